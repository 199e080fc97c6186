/*
 * slurmstepd, when a step's last task on the node has exited: have a policy process write the job's receipt.
 * That process runs as the job's user. Root only asks whether the ledger is empty, and hands over the first
 * task's standard error, which that task gave it before it was executed.
 */
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "option.h"
#include "plugin.h"

#define PATIENCE_MS 1000

void receipt_begin(struct step *step)
{
	struct receipt *receipt = &step->receipt;

	if (option_leaves_ledger(step->option))
		state_mark_incomplete(&step->state);
	receipt->is_open = step->state.ledger[0] &&
			   socketpair(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, receipt->ends) == 0;
	if (receipt->is_open)
		state_start_tasks(&step->state);
}

/* slurmstepd's own standard error is the task's only without --pty. */
void receipt_offer_output(const struct step *step, spank_t spank)
{
	int task = -1;

	if (step->receipt.is_open && spank_get_item(spank, S_TASK_ID, &task) == ESPANK_SUCCESS && task == 0)
		send_fds(step->receipt.ends[1], "e", 1, (int[]){ STDERR_FILENO }, 1);
}

/* Gives the task's standard error, or -1. Slurm waits for the step's output until that is closed. */
static int take_output(struct receipt *receipt)
{
	char byte;
	int output;

	receive_fds(receipt->ends[0], &byte, 1, &output, 1);
	close_fd(&receipt->ends[0]);
	close_fd(&receipt->ends[1]);
	receipt->is_open = false;
	return output;
}

/* A batch script or an interactive shell speaks for the steps that it starts. */
static bool speaks_for_job(const struct step *step, bool is_last)
{
	static const char script[] = "\nscript=1\n";

	if (strcmp(step->name, "batch") == 0 || strcmp(step->name, "interactive") == 0)
		return true;
	return is_last && !memmem(step->shared->record, LONGEST_RECORD, script, strlen(script));
}

static void write_receipt(struct step *step, int output, bool is_whole)
{
	struct launch *launch = &step->launch;

	close_fd(&step->policy_fd);
	close_fd(&step->lifeline_fd);
	close_fd(&step->query_fd);
	step->shared->last_words[0] = '\0';
	launch->facts[launch->fact_count++] = is_whole ? "receipt=whole" : "receipt=incomplete";
	launch->tasks = 1;
	launch->started_ms = now_ms();
	if (launch->timeout_ms > PATIENCE_MS)
		launch->timeout_ms = PATIENCE_MS;

	bool ended = (policy_start(step, true) || policy_start(step, false)) &&
		     send_fds(step->policy_fd, "r", 1, &output, 1) > 0 &&
		     await_input(step->policy_fd, launch->started_ms + launch->timeout_ms);

	close_fd(&step->policy_fd);
	close_fd(&step->lifeline_fd); /* which kills the process, even a stopped one */
	if (!ended || step->shared->last_words[0])
		slurm_info("shardguard: job=%u step=%s has no receipt: the policy failed or took more than %d ms",
			   step->job_id, step->name, launch->timeout_ms);
}

void receipt_task_exit(struct step *step, spank_t spank)
{
	struct receipt *receipt = &step->receipt;
	int task = -1, status = -1;

	if (!receipt->is_open)
		return;
	spank_get_item(spank, S_TASK_ID, &task);
	if (receipt->exited && task == receipt->latest)
		return; /* plugstack.conf lists the plugin twice */
	receipt->latest = task;
	spank_get_item(spank, S_TASK_EXIT_STATUS, &status);
	if (status != 0)
		state_mark_incomplete(&step->state);
	if (++receipt->exited < step->tasks)
		return;

	int output = take_output(receipt);
	bool is_last = state_end_tasks(&step->state);

	if (output >= 0 && !step->fault[0] && speaks_for_job(step, is_last) && state_ledger_is_used(&step->state))
		write_receipt(step, output, is_last && !state_is_incomplete(&step->state));
	close_fd(&output);
}
