// SPDX-License-Identifier: GPL-2.0

//! Shows that the channel's simulation detects broken de-duplication, by running it on copies of
//! this crate that contain such a bug.

use std::{fs, path::Path, process::Command};

const DEDUPLICATION: &str = "let is_replay = sequence < self.arrived;";
const BROKEN: [&str; 2] = [
    "let is_replay = false;",
    // Only the newest message is delivered twice.
    "let is_replay = sequence + 1 < self.arrived;",
];

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

#[test]
fn the_simulation_catches_a_broken_deduplication() {
    let original = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let workspace = scratch.join("mutants");
    copy(original, &workspace.join("mutant"));
    copy(&original.join("../address"), &workspace.join("address"));
    let root = original.join("../..");
    fs::copy(root.join("Cargo.lock"), workspace.join("Cargo.lock")).unwrap();
    let manifest = fs::read_to_string(root.join("Cargo.toml")).unwrap();
    let settings = &manifest[manifest.find("[workspace.package]").unwrap()..];
    let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = [\"mutant\"]\n{settings}");
    fs::write(workspace.join("Cargo.toml"), manifest).unwrap();

    let source = fs::read_to_string(original.join("channel/inbox.rs")).unwrap();
    assert_eq!(source.matches(DEDUPLICATION).count(), 1);
    for broken in BROKEN {
        let mutant = source.replace(DEDUPLICATION, broken);
        fs::write(workspace.join("mutant/channel/inbox.rs"), mutant).unwrap();
        // This test's target folder already holds the compiled dependencies.
        let run = Command::new(env!("CARGO"))
            .args(["test", "--offline", "--test", "simulation", "--target-dir"])
            .args([
                scratch.parent().unwrap(),
                Path::new("one_cut_at_every_point"),
            ])
            .current_dir(&workspace)
            .output()
            .unwrap();
        let output = String::from_utf8([run.stdout, run.stderr].concat()).unwrap();
        assert!(output.contains("test result: FAILED"), "{broken}\n{output}");
        // A run without a cut replays nothing and must pass, so the failing run has a cut.
        let last_run = output.lines().rfind(|line| line.starts_with("seed "));
        assert!(
            last_run.is_some_and(|line| !line.ends_with("[]")),
            "{output}"
        );
    }
}
