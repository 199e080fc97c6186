# Under the view layer, bound into every container as /.singularity.d/env/01-base.sh, where an image has only
# comments. Apptainer's built-in shell reads it first, and starts the program with `exec` after every other
# setting. environment.sh has to run at that last moment.
exec() {
	if [ $# -gt 0 ]; then
		unset -f exec
		source /.singularity.d/actions/apptainer/environment.sh
	fi
	builtin exec "$@"
}

# In a bare root filesystem our mount has made this folder, and Apptainer then skips these two files.
if ! [ -e /.singularity.d/env/99-base.sh ]; then
	! [ -f /environment ] || source /environment
	source /.inject-apptainer-env.sh
fi
