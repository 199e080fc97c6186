#!/bin/bash
# An enroot hook that takes a step's cap into its container. Link it into /etc/enroot/hooks.d/, or into
# ~/.config/enroot/hooks.d/. It runs on the host, in the task's environment.
set -euf
[ -n "${SHARDGUARD_WROTE:-}" ] || exit 0

echo "@PREFIX@/lib/shardguard @PREFIX@/lib/shardguard none x-create=dir,bind,ro,nosuid,nodev,nofail" \
	>>"$ENROOT_MOUNTS"
if [[ ${SHARDGUARD_LEDGER:-} =~ ^/[A-Za-z0-9_./@+-]+$ && -f $SHARDGUARD_LEDGER ]]; then
	echo "$SHARDGUARD_LEDGER $SHARDGUARD_LEDGER none x-create=file,bind,rw,nosuid,nodev,noexec,nofail" \
		>>"$ENROOT_MOUNTS"
fi

# Succeeds if the image or the user has set the variable for the container, and leaves it in $value.
is_set() {
	value=$(sed -n "/^$1=/h; \${g;p}" "$ENROOT_ENVIRON")
	[ -n "$value" ] && value=${value#*=}
}

# A line break would start another variable.
put() { [[ $2 == *$'\n'* ]] || printf '%s=%s\n' "$1" "$2" >>"$ENROOT_ENVIRON"; }

# enroot alone starts from an empty environment. pyxis keeps each task's own, but lays this file over them
# all, so one task's plan must not be written here.
cleaned=yes
[ -z "${PYXIS_VERSION:-}${PYXIS_RUNTIME_PATH:-}" ] || cleaned=

IFS=' '
for word in $SHARDGUARD_WROTE; do
	[[ $word =~ ^[A-Za-z_][A-Za-z0-9_]*= && $word != APPTAINER* ]] || continue
	name=${word%%=*}
	text=${word#*=}
	text=${text//%20/ }
	text=${text//%25/%}
	if [ "$name" != PYTHONPATH ] && [ "$name" != LD_PRELOAD ]; then
		[ -z "$cleaned" ] || is_set "$name" || put "$name" "$text"
	elif ! is_set "$name"; then
		[ -z "$cleaned" ] || put "$name" "$text"
	elif [[ :${value// /:}: != *":$text:"* ]]; then
		put "$name" "$text${value:+:$value}"
	fi
done
[ -z "$cleaned" ] || put SHARDGUARD_WROTE "$SHARDGUARD_WROTE"
