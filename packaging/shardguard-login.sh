# For /etc/profile.d on GPU nodes: gives a login that pam_slurm_adopt has adopted its job's GPUs and cap.
# sh, bash and zsh read it, perhaps under `set -eu`. It never writes to standard output, reads no input,
# and starts no process unless the shell is in a job's extern step and has no cap yet.
# shellcheck shell=sh

_shardguard_is_adopted() {
	while read -r _shardguard_lines; do
		case $_shardguard_lines in */step_extern | */step_extern/*) return 0 ;; esac
	done </proc/self/cgroup
	return 1
}

_shardguard_ask() {
	command timeout --foreground -s KILL 3 @PREFIX@/bin/shardguard login --timeout 1 </dev/null
}

if [ -z "${SHARDGUARD_PLAN-}" ] && [ -x @PREFIX@/bin/shardguard ] && _shardguard_is_adopted 2>/dev/null; then
	# Only a person gets the notice. Only a whole answer is used.
	case $- in
	*i*) _shardguard_lines=$(_shardguard_ask) || _shardguard_lines= ;;
	*) _shardguard_lines=$(_shardguard_ask 2>/dev/null) || _shardguard_lines= ;;
	esac
	# The subshell tries first, since assigning to a read-only variable would end some shells.
	if (eval "$_shardguard_lines") 2>/dev/null; then
		eval "$_shardguard_lines" || :
	fi
fi
unset _shardguard_lines
unset -f _shardguard_is_adopted _shardguard_ask
