# Apptainer's built-in shell reads this after the image's settings and --env, so it can put the hook and the
# driver layer before those, and keep them. The recipes bind it as /.singularity.d/env/99-shardguard.sh, and
# under the view layer start.sh reads it.
#
# In the first case the host's variables are still unset. Apptainer holds them in __exported_env__, one to a
# line, and afterwards restores those that are still unset.
_sg_mounted=/.singularity.d/actions

# Succeeds if the host's variable is on its way in, and leaves its value in _sg_value.
_sg_from_host() {
	local all=$'\n'${__exported_env__:-} start=$'\n'$1= end=$'\n'
	_sg_value=
	[[ $all == *"$start"* ]] || return 1
	_sg_value=${all#*"$start"}
	_sg_value=${_sg_value%%"$end"*}
}

# Leaves in _sg_inside the path that one of our files on the host has in here. Fails if it has none.
# It has no loop, since in Apptainer's shell `return` does not leave a `for`.
_sg_locate() {
	local node=${1%/jobs/*}
	_sg_inside=$1
	[ -e "$_sg_inside" ] || _sg_inside=$_sg_mounted/${1##*/lib/shardguard/}
	[ -e "$_sg_inside" ] || _sg_inside=$_sg_mounted/apptainer/state/${node##*/}${1#"$node"}
	[ -e "$_sg_inside" ]
}

# Makes a variable, and the record of it, name the file by the path that it has in here.
_sg_relocate() {
	local value=${!1}
	[ "$2" != "$_sg_inside" ] || return 0
	export "$1=${value//"$2"/$_sg_inside}" "SHARDGUARD_WROTE=${SHARDGUARD_WROTE//"=$2"/=$_sg_inside}"
}

_sg_prepend() {
	local name=$1 ours
	_sg_locate "$2" || return 0
	_sg_relocate "$name" "$2"
	ours=$_sg_inside
	if test -v "$name"; then _sg_value=${!name}; else _sg_from_host "$name"; fi
	[[ :${_sg_value// /:}: != *":$ours:"* ]] || return 0
	export "$name=$ours${_sg_value:+:$_sg_value}"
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
		'' | [0-9]* | *[!A-Za-z0-9_]* | APPTAINER*) ;;
		PYTHONPATH | LD_PRELOAD) _sg_prepend "$name" "$text" ;;
		*) [ -z "$cleaned" ] || test -v "$name" || export "$name=$text" ;;
		esac
	done
}

# Apptainer lists its binds for the next container to repeat. On the host ours do not exist, which is fatal.
_sg_forget_binds() {
	local name value entry kept
	for name in APPTAINER_BIND SINGULARITY_BIND; do
		value=${!name}, kept=
		while [ -n "$value" ]; do
			entry=${value%%,*}
			value=${value#*,}
			[[ $entry == "$_sg_mounted"* || $entry == /.singularity.d/env/01-base.sh ]] || kept=$kept,$entry
		done
		! test -v "$name" || export "$name=${kept#,}"
	done
}

_sg_apply
if [ -d "$_sg_mounted/apptainer" ]; then
	for _sg_name in ${!SHARDGUARD_LEDGER@}; do # this also lists the host's while they are unset
		[ -z "${!_sg_name}" ] || ! _sg_locate "${!_sg_name}" || _sg_relocate "$_sg_name" "${!_sg_name}"
	done
	_sg_forget_binds
fi
unset SHARDGUARD_CARRIED _sg_value _sg_inside _sg_name _sg_mounted
