# Bound into a container as /.singularity.d/env/99-shardguard.sh. Apptainer's built-in shell reads it after
# the image's settings and --env, so it can put the hook and the driver layer before those, and keep them.
#
# At this point the host's variables are unset. Apptainer holds them in __exported_env__, one to a line, and
# afterwards restores those that are still unset.

# Succeeds if the host's variable is on its way in, and leaves its value in _sg_value.
_sg_from_host() {
	local all=$'\n'${__exported_env__:-} start=$'\n'$1= end=$'\n'
	_sg_value=
	[[ $all == *"$start"* ]] || return 1
	_sg_value=${all#*"$start"}
	_sg_value=${_sg_value%%"$end"*}
}

_sg_prepend() {
	local name=$1 ours=$2
	[ -e "$ours" ] || return 0
	if test -v "$name"; then _sg_value=${!name}; else _sg_from_host "$name"; fi
	[[ :${_sg_value// /:}: != *":$ours:"* ]] || return 0
	export "$name=$ours${_sg_value:+:$_sg_value}"
	# Otherwise the hook would take the other entries for a script's `$PYTHONPATH:/x`.
	[ -z "$_sg_value" ] || export "SHARDGUARD_WAS_$name=$_sg_value"
}

_sg_apply() {
	local wrote word name text cleaned= backslash='\'
	if _sg_from_host SHARDGUARD_WROTE; then
		wrote=$_sg_value
	elif [ -n "${SHARDGUARD_CARRIED:-}" ]; then
		wrote=$(printf "${SHARDGUARD_CARRIED//[%]/$backslash}")
		cleaned=yes
		text=${wrote#* -- }
		export SHARDGUARD_WROTE="${text% }"
	fi
	wrote="$wrote "
	while [ -n "$wrote" ]; do
		word=${wrote%% *}
		wrote=${wrote#* }
		[[ $word == *=* ]] || continue
		name=${word%%=*}
		text=${word#*=}
		text=${text//[%]20/ }
		text=${text//[%]25/%}
		case $name in
		'' | [0-9]* | *[!A-Za-z0-9_]*) ;;
		PYTHONPATH | LD_PRELOAD) _sg_prepend "$name" "$text" ;;
		*) [ -z "$cleaned" ] || test -v "$name" || export "$name=$text" ;;
		esac
	done
}

_sg_apply
unset SHARDGUARD_CARRIED _sg_value
