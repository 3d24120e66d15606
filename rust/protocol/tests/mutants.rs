// SPDX-License-Identifier: GPL-2.0

//! Shows that the device's simulation detects bugs, by running it on a copy of this crate that has them.
//! The copy is built once, and `TANDEM_MUTANT` chooses the bug.

use std::{fs, path::Path, process::Command};

struct Mutant {
    file: &'static str,
    /// An expression in the file, and what the mutant has instead.
    change: [&'static str; 2],
    caught_by: &'static str,
}

const TRANSFERS: &str = "random_faults_in_transfers";
const SERVICE: &str = "random_faults_in_a_service";

const MUTANTS: [Mutant; 7] = [
    // Data is sent again from too early a point.
    Mutant {
        file: "stream/log.rs",
        change: ["ahead as usize * WORD", "0"],
        caught_by: TRANSFERS,
    },
    // A killed writer's transfer ends cleanly.
    Mutant {
        file: "channel/writing.rs",
        change: ["exit == Exit::Killed && (is_last || has_written)", "false"],
        caught_by: TRANSFERS,
    },
    // A close does not wait.
    Mutant {
        file: "channel/writing.rs",
        change: ["delivered.has_reached(&mark)", "true"],
        caught_by: TRANSFERS,
    },
    // A server that dies leaves its client waiting.
    Mutant {
        file: "channel/writing.rs",
        change: ["(is_duplex || exit == Exit::Killed)", "false"],
        caught_by: SERVICE,
    },
    // The next reader gets the rest of a transfer.
    Mutant {
        file: "channel/reading.rs",
        change: ["envelope.transfer == self.head.abandoned", "false"],
        caught_by: TRANSFERS,
    },
    // Anybody gets a dead client's answer.
    Mutant {
        file: "channel/reading.rs",
        change: ["self.is_asker(addressee)", "true"],
        caught_by: SERVICE,
    },
    // A read does not tell the sender that there is room again.
    Mutant {
        file: "channel/reading.rs",
        change: ["self.streams.is_update_due(&self.fifos)", "false"],
        caught_by: TRANSFERS,
    },
];

const SWITCH: &str = "
extern crate std;
#[allow(missing_docs)]
pub fn is_mutant(number: &str) -> bool {
    static CHOSEN: std::sync::OnceLock<std::string::String> = std::sync::OnceLock::new();
    CHOSEN.get_or_init(|| std::env::var(\"TANDEM_MUTANT\").unwrap()) == number
}
";

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        match entry.path().is_dir() {
            true => copy(&entry.path(), &to.join(entry.file_name())),
            false => drop(fs::copy(entry.path(), to.join(entry.file_name())).unwrap()),
        }
    }
}

fn edit(path: &Path, change: impl FnOnce(String) -> String) {
    fs::write(path, change(fs::read_to_string(path).unwrap())).unwrap();
}

#[test]
fn the_simulation_catches_each_mutant() {
    let original = Path::new(env!("CARGO_MANIFEST_DIR"));
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let workspace = scratch.join("mutants");
    // An earlier run may have left files that no longer exist.
    _ = fs::remove_dir_all(&workspace);
    copy(original, &workspace.join("mutant"));
    copy(&original.join("../address"), &workspace.join("address"));
    let root = original.join("../..");
    fs::copy(root.join("Cargo.lock"), workspace.join("Cargo.lock")).unwrap();
    let manifest = fs::read_to_string(root.join("Cargo.toml")).unwrap();
    let settings = &manifest[manifest.find("[workspace.package]").unwrap()..];
    let manifest = format!("[workspace]\nresolver = \"3\"\nmembers = [\"mutant\"]\n{settings}");
    fs::write(workspace.join("Cargo.toml"), manifest).unwrap();

    edit(&workspace.join("mutant/lib.rs"), |source| source + SWITCH);
    for (number, mutant) in MUTANTS.iter().enumerate() {
        let (file, [right, wrong]) = (mutant.file, mutant.change);
        edit(&workspace.join("mutant").join(file), |source| {
            assert_eq!(source.matches(right).count(), 1, "{file}: {right}");
            let choice =
                format!("(if crate::is_mutant(\"{number}\") {{ {wrong} }} else {{ {right} }})");
            source.replace(right, &choice)
        });
    }
    let simulate = |mutant: &str, test: &str| {
        // This test's target folder already holds the compiled dependencies.
        let run = Command::new(env!("CARGO"))
            .args(["test", "--offline", "--test", "device", "--target-dir"])
            .args([scratch.parent().unwrap(), Path::new(test)])
            .env("TANDEM_MUTANT", mutant)
            .env_remove("SEED")
            .current_dir(&workspace)
            .output()
            .unwrap();
        String::from_utf8([run.stdout, run.stderr].concat()).unwrap()
    };
    let output = simulate("none", SERVICE);
    assert!(output.contains("test result: ok. 1 passed"), "{output}");
    for (number, mutant) in MUTANTS.iter().enumerate() {
        let output = simulate(&number.to_string(), mutant.caught_by);
        assert!(
            output.contains("test result: FAILED"),
            "{output}\nthis survived: {:?}",
            mutant.change
        );
    }
}
