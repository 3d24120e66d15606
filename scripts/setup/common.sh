# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Shared by the set-up scripts.

say() { printf '==> %s\n' "$*" >&2; }

die() {
	printf 'error: %s\n' "$1" >&2
	[ $# -lt 2 ] || printf '  fix: %s\n' "$2" >&2
	exit 1
}

# logged LOG COMMAND...: run a long command, showing only how far it is, or its last lines if it fails.
logged() {
	local log=$1 start=$SECONDS status=0
	shift
	"$@" 2>&1 </dev/null | tee "$log" | {
		local line shown=$SECONDS
		while IFS= read -r line; do
			if ((SECONDS - shown >= 15)); then
				shown=$SECONDS
				printf '    %4d s  %.100s\n' $((SECONDS - start)) "$line" >&2
			fi
		done
	} || status=$?
	if ((status)); then
		tail -n 30 "$log" >&2
		die "$1 failed with status $status"
	fi
}

# stage DIR KEY FUNCTION: unless DIR was completed for KEY, empty it and call FUNCTION DIR.
# The key is written last, so an interrupted stage is simply done again.
stage() {
	local dir=$1 key=$2 lock
	mkdir -p "$(dirname "$dir")"
	exec {lock}>"$dir.lock"
	flock -n "$lock" || { say "Waiting for another set-up of $(basename "$dir")"; flock -w 3600 "$lock"; }
	if [ ! -d "$dir" ] || [ ! -f "$dir.key" ] || [ "$(cat "$dir.key")" != "$key" ]; then
		rm -f "$dir.key"
		rm -rf --one-file-system "$dir"
		mkdir "$dir"
		"$3" "$dir"
		printf '%s\n' "$key" >"$dir.key"
	fi
	exec {lock}>&-
}

# The words of the given files, without comments.
words() { sed 's/#.*//' "$@" | xargs; }

digest() { sha256sum | cut -c1-16; }
