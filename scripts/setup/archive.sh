# SPDX-License-Identifier: GPL-2.0
# shellcheck shell=bash
# Taking packages from Debian's archive without installing them. For the root, after common.sh.

# use_archive ARCH: from here on, apt sees today's packages for ARCH. The root's own lists stay as they are.
use_archive() {
	local state
	state=$(mktemp -d)
	mkdir -p "$state/lists/partial"
	export APT_CONFIG=$state/apt.conf
	cat >"$APT_CONFIG" <<-END
		APT::Architecture "$1";
		APT::Architectures "$1";
		Acquire::Languages "none";
		Debug::NoLocking "true";
		Dir::Cache "$state";
		Dir::State::lists "$state/lists";
	END
	logged "$state/log" apt-get update --error-on=any
}

# unpack_debs DIR: unpack the .deb files in DIR, and remove them.
unpack_debs() {
	local deb
	for deb in "$1"/*.deb; do
		dpkg-deb --fsys-tarfile "$deb" | tar -x --no-same-owner --keep-directory-symlink -C "$1"
		rm "$deb"
	done
}

# unpack DIR PACKAGE...
unpack() {
	(cd "$1" && logged "$1.log" apt-get download "${@:2}")
	unpack_debs "$1"
}

# unpack_with_dependencies DIR APT-ARGUMENT...: unpack what `apt-get install` would add to the root.
unpack_with_dependencies() {
	logged "$1.log" apt-get install -y --download-only --no-install-recommends -o Dir::Cache::archives="$1" "${@:2}"
	rmdir "$1/partial"
	unpack_debs "$1"
}

# unpack_kernel DIR RELEASE VERSION IMAGE: unpack a kernel's image, modules and headers.
unpack_kernel() {
	unpack "$1" {"$4",linux-{modules,headers}-"$2"}="$3"
	ln -s usr/lib "$1/lib"
	[ -e "$1/lib/modules/$2/vmlinuz" ] || mv "$1/lib/modules/$2"/vmlinuz{.unsigned,}
	logged "$1.log" depmod -b "$1" "$2"
	echo "$2" >"$1/release"
}

# unpack_source DIR VERSION PACKAGE: make DIR/usr/src/PACKAGE, a kernel source tree.
unpack_source() {
	unpack "$1" "$3=$2"
	tar -C "$1/usr/src" -I 'xz -T0' -xf "$1/usr/src/$3.tar.xz"
	rm "$1/usr/src/$3.tar.xz"
}

versions() { apt-cache madison "$1" | awk -F' *[|] *' '{ print $2 }' | sort -rV; }

has_version() { grep -qxF "$2" <<<"$(versions "$1")"; }

all_series() { apt-cache pkgnames linux-source- | sed 's/^linux-source-//' | sort -V; }

# whole_kernels SERIES FLAVOUR: the release, package version, image package and source package of each kernel in
# backports that apt can fetch whole, newest first. FLAVOUR is Debian's, such as rt-amd64.
# Backports keeps parts of several versions, and signs an image some days after building it.
whole_kernels() {
	local version release image
	for version in $(versions "linux-source-$1" | grep -F '~bpo'); do
		release=${version%%-*}+deb13-$2
		for image in linux-binary-{,unsigned-}"$release"; do
			if has_version "$image" "$version" && has_version "linux-modules-$release" "$version" &&
				has_version "linux-headers-$release" "$version"; then
				echo "$release $version $image linux-source-$1"
				break
			fi
		done
	done
}

make_siw() {
	cp "$siw_source"/* "$1"
	logged "$1.log" make -C "$1/../build" M="$1" -j"$(nproc)" \
		CONFIG_RDMA_SIW=m DEBUG_CFLAGS= CONFIG_DEBUG_INFO_BTF_MODULES= modules
}

# add_siw KERNEL SOURCE: build Soft-iWARP, which Debian leaves out, into KERNEL/siw.
add_siw() {
	local siw_source=$2/drivers/infiniband/sw/siw
	stage "$1/siw" "$(cat "$1.key")" make_siw
}
