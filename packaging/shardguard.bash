# bash completion for shardguard(1)

_shardguard() {
	local word=${COMP_WORDS[COMP_CWORD]} before=${COMP_WORDS[COMP_CWORD - 1]} words
	local cluster="--plugstack --node --timeout" builds="--python --slurm-prefix --packages"
	COMPREPLY=()

	# bash makes three words of --flag=value.
	if [ "$word" = = ]; then
		word=
	elif [ "$before" = = ]; then
		before=${COMP_WORDS[COMP_CWORD - 2]}
	fi

	if [[ " ${COMP_WORDS[*]:0:COMP_CWORD} " == *" -- "* ]]; then
		before=--
	fi
	case $before in
	--plugstack | --textfile | --html | --python | --)
		compopt -o filenames 2>/dev/null
		mapfile -t COMPREPLY < <(compgen -f -- "$word")
		return
		;;
	--prefix | --destdir | --slurm-prefix)
		compopt -o filenames 2>/dev/null
		mapfile -t COMPREPLY < <(compgen -d -- "$word")
		return
		;;
	--user)
		mapfile -t COMPREPLY < <(compgen -u -- "$word")
		return
		;;
	--node | --timeout | --procs | --partition | --tolerance | --interval | --listen | --cancel-after | --on-event | --gpu | --nodes)
		return
		;;
	--since | --prometheus | --shards | --gres) return ;;
	--by) words="user account partition job" ;;
	--packages) words="pip system" ;;
	--auth) words="munge slurm" ;;
	--settings)
		compopt -o nospace 2>/dev/null
		words="mode= layers= partitions= exempt_users= exempt_accounts= exempt_qos= allow_off= headroom=
			gpu_memory= shards_per_gpu= expandable_segments= on_error= timeout= quiet= state_dir="
		;;
	*)
		case $COMP_CWORD:${COMP_WORDS[1]} in
		1:*) words="setup usage check explain exec login fit status watch demo sandbox build --version" ;;
		*:setup) words="--plugstack --timeout --json --write --no-jobs" ;;
		*:usage) words="--plugstack --timeout --json --csv --html --since --by --prometheus --shards" ;;
		*:check) words="$cluster --json --health --job --gres --partition" ;;
		*:explain) words="$cluster --json --exports" ;;
		*:exec | *:login) words=$cluster ;;
		*:fit) words="$cluster --json --procs --partition --flags" ;;
		*:status) words="$cluster --json --watch --tolerance --me" ;;
		*:watch) words="$cluster --interval --listen --textfile --cancel-after --once --tolerance
			--admin-comment --on-event --publish-names" ;;
		*:demo) words=$builds ;;
		*:sandbox) words="$builds --settings --gpu --simulate --nodes --user --auth --configless" ;;
		*:build) words="$builds --prefix --destdir" ;;
		*) return ;;
		esac
		words+=" --help"
		;;
	esac
	mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
}

complete -F _shardguard shardguard
