#!/bin/sh
# Compares the binding's and the stand-in's declarations with the CANN headers in $1.
set -eu
include=$1
here=$(dirname "$0")

if [ ! -f "$include/acl/acl_rt.h" ]; then
	echo "CANN_INCLUDE is '$include', which has no acl/acl_rt.h; use the include folder of an installed CANN," \
		"such as /usr/local/Ascend/cann/include" >&2
	exit 1
fi

compile() {
	${CXX:-c++} -std=c++17 -fsyntax-only -isystem "$include" -isystem "$include/aclnn" -isystem "$include/aclnnop" "$@"
}

# All that the stand-in declares under CANN's own names. No public header has GetMaxWorkspaceSize.
names=$(${CXX:-c++} -E -P -x c "$here/../sim/include/aclnn.h" "$here/../sim/include/hccl.h" |
	grep -oE '\<(acl|Hccl)\w+\(|\<(ACL|HCCL)_\w+' |
	grep -vE 'GetMaxWorkspaceSize|^ACL_OK$' | sed -E 's/^(\w+)\($/FUNCTION(\1)/; s/^(ACL|HCCL)_.*/CONSTANT(&)/' | tr '\n' ' ')

compile "$here/binding.cc"
compile -DSIM_NAMES="$names" "$here/sim.cc"
echo "The binding and the stand-in agree with $include."
