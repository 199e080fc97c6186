# bash completion for shardguard(1)

_shardguard() {
	local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} command= offer=()
	((COMP_CWORD == 1)) || command=${COMP_WORDS[1]}

	# bash makes three words of --flag=value.
	if [ "$word" = = ]; then
		word=
	elif [ "$before" = = ]; then
		before=${COMP_WORDS[COMP_CWORD - 2]}
	fi

	case $command:$before in
	# arms: written by tools/generate.py
	:*) offer=(-W "setup check explain exec login fit status usage watch demo sandbox build uninstall --version --help") ;;
	setup:--plugstack) offer=(-f) ;;
	setup:--timeout) offer=() ;;
	setup:*) offer=(-W "--help --write --report --no-jobs --plugstack --timeout --json") ;;
	check:--gres) offer=() ;;
	check:--partition) offer=() ;;
	check:--plugstack) offer=(-f) ;;
	check:--node) offer=() ;;
	check:--timeout) offer=() ;;
	check:*) offer=(-W "--help --health --job --gres --partition --plugstack --node --timeout --json") ;;
	explain:--plugstack) offer=(-f) ;;
	explain:--node) offer=() ;;
	explain:--timeout) offer=() ;;
	explain:*) offer=(-W "--help --exports --plugstack --node --timeout --json") ;;
	exec:--plugstack) offer=(-f) ;;
	exec:--node) offer=() ;;
	exec:--timeout) offer=() ;;
	exec:*) offer=(-W "--help --plugstack --node --timeout") ;;
	login:--plugstack) offer=(-f) ;;
	login:--node) offer=() ;;
	login:--timeout) offer=() ;;
	login:*) offer=(-W "--help --plugstack --node --timeout") ;;
	fit:--procs) offer=() ;;
	fit:--partition) offer=() ;;
	fit:--plugstack) offer=(-f) ;;
	fit:--node) offer=() ;;
	fit:--timeout) offer=() ;;
	fit:*) offer=(-W "--help --procs --partition --plugstack --node --timeout --json --flags") ;;
	status:--tolerance) offer=() ;;
	status:--plugstack) offer=(-f) ;;
	status:--node) offer=() ;;
	status:--timeout) offer=() ;;
	status:*) offer=(-W "--help --me --watch --tolerance --plugstack --node --timeout --json") ;;
	usage:--since) offer=() ;;
	usage:--by) offer=(-W "user account partition job") ;;
	usage:--prometheus) offer=() ;;
	usage:--shards) offer=() ;;
	usage:--plugstack) offer=(-f) ;;
	usage:--timeout) offer=() ;;
	usage:--html) offer=(-f) ;;
	usage:*) offer=(-W "--help --since --by --prometheus --shards --plugstack --timeout --json --csv --html") ;;
	watch:--interval) offer=() ;;
	watch:--listen) offer=() ;;
	watch:--textfile) offer=(-f) ;;
	watch:--cancel-after) offer=() ;;
	watch:--on-event) offer=() ;;
	watch:--tolerance) offer=() ;;
	watch:--plugstack) offer=(-f) ;;
	watch:--node) offer=() ;;
	watch:--timeout) offer=() ;;
	watch:*) offer=(-W "--help --interval --listen --textfile --cancel-after --admin-comment --on-event --publish-names --once --tolerance --plugstack --node --timeout") ;;
	demo:--python) offer=(-f) ;;
	demo:--slurm-prefix) offer=(-d) ;;
	demo:--packages) offer=(-W "pip system") ;;
	demo:*) offer=(-W "--help --python --slurm-prefix --packages") ;;
	sandbox:--settings) offer=(-W "mode= layers= compute= partitions= exempt_partitions= exempt_users= exempt_accounts= exempt_qos= allow_off= headroom= gpu_memory= shards_per_gpu= shard_layouts= expandable_segments= on_error= timeout= quiet= note= state_dir=") ;;
	sandbox:--gpu) offer=() ;;
	sandbox:--nodes) offer=() ;;
	sandbox:--user) offer=(-u) ;;
	sandbox:--auth) offer=(-W "munge slurm") ;;
	sandbox:--python) offer=(-f) ;;
	sandbox:--slurm-prefix) offer=(-d) ;;
	sandbox:--packages) offer=(-W "pip system") ;;
	sandbox:*) offer=(-W "--help --settings --gpu --simulate --nodes --user --auth --configless --python --slurm-prefix --packages") ;;
	build:--prefix) offer=(-d) ;;
	build:--destdir) offer=(-d) ;;
	build:--python) offer=(-f) ;;
	build:--slurm-prefix) offer=(-d) ;;
	build:--packages) offer=(-W "pip system") ;;
	build:*) offer=(-W "--help --prefix --destdir --python --slurm-prefix --packages") ;;
	uninstall:--prefix) offer=(-d) ;;
	uninstall:*) offer=(-W "--help --prefix --dry-run") ;;
	# end of arms
	esac
	[[ " ${COMP_WORDS[*]:0:COMP_CWORD} " != *" -- "* ]] || offer=(-f)

	case ${offer[*]} in
	-f | -d) compopt -o filenames 2>/dev/null ;;
	*=) compopt -o nospace 2>/dev/null ;;
	esac
	mapfile -t COMPREPLY < <(compgen "${offer[@]}" -- "$word")
}

complete -F _shardguard shardguard
