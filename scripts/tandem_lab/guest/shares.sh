# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=dash
# For init: mounting the folders of `scripts/lab --share` in the guest's root, /root.

# make_mount_point FOLDER. Where the root is read-only, the nearest folder that exists is replaced with one in memory
# that has the same entries.
make_mount_point() {
	local parent="$1" entry copy
	! mkdir -p "$1" 2>/dev/null || return 0
	until [ -d "$parent" ]; do parent=${parent%/*}; done
	mkdir -p /spare
	mount -t tmpfs -o mode=755 tmpfs /spare
	for entry in "$parent"/* "$parent"/.[!.]*; do
		copy=/spare/${entry##*/}
		if [ -L "$entry" ]; then
			cp -P "$entry" "$copy"
		elif [ -e "$entry" ]; then
			if [ -d "$entry" ]; then mkdir "$copy"; else : >"$copy"; fi
			mount -o rbind "$entry" "$copy"
		fi
	done
	mkdir -p "/spare${1#"$parent"}"
	# A file that misses the share must give an error, and not vanish with the guest.
	mount -o remount,ro tmpfs /spare
	mount -o move /spare "$parent"
}

# mount_shares 9P-OPTIONS, with the list that shares.py makes as standard input.
mount_shares() {
	local source path
	while IFS= read -r source && IFS= read -r path; do
		make_mount_point "/root$path"
		case $source in
		/*) mount -o bind "/root$source" "/root$path" ;;
		# cache=mmap allows writable mappings. With directio, read() and write() still go straight to the host.
		*) mount -t 9p -o "$1,cache=mmap,directio" "$source" "/root$path" ;;
		esac
	done
}
