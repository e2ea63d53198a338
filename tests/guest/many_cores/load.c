// Threads that use CPU time through /dev/halt. It prints a line once all have started.
//
//     load busy THREADS                      always runnable
//     load pinned THREADS                    the same, with thread N held to CPU N
//     load sleepy THREADS WORK_US CYCLE_US   each works, then sleeps for the rest of a cycle on average
//     load bursts THREADS WORK_US CYCLE_US   all wake together at the start of each cycle
//     load once 1 WORK_US WORK_US            works, prints the seconds that it took, and exits
//
// Work is counted on the thread's own CPU clock, and includes the cost of waking. So a thread that
// never waits for a CPU uses WORK_US / CYCLE_US of one.
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

#define SECOND_NS 1000000000L
#define STACK_BYTES 65536

static int device;
static long work_ns, cycle_ns;
static pthread_barrier_t all_started;

static long now_ns(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * SECOND_NS + now.tv_nsec;
}

static void sleep_until(long at_ns)
{
	struct timespec at = {at_ns / SECOND_NS, at_ns % SECOND_NS};

	clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &at, NULL);
}

static void halt(long limit_ns)
{
	if (ioctl(device, 0, limit_ns))
		err(1, "/dev/halt");
}

static void work_until(long used_ns)
{
	for (long left_ns; (left_ns = used_ns - now_ns(CLOCK_THREAD_CPUTIME_ID)) > 0;)
		halt(left_ns);
}

static void busy(long index)
{
	for (;;)
		halt(0);
}

static void pinned(long index)
{
	cpu_set_t cpus;

	CPU_ZERO(&cpus);
	CPU_SET(index, &cpus);
	if (sched_setaffinity(0, sizeof cpus, &cpus))
		err(1, "CPU %ld", index);
	busy(index);
}

static void sleepy(long index)
{
	unsigned int seed = getpid() + index;

	for (long used_ns = now_ns(CLOCK_THREAD_CPUTIME_ID);;) {
		double stretch = 0.5 + (double)rand_r(&seed) / RAND_MAX;

		sleep_until(now_ns(CLOCK_MONOTONIC) + stretch * (cycle_ns - work_ns));
		work_until(used_ns += work_ns);
	}
}

static void bursts(long index)
{
	for (long used_ns = now_ns(CLOCK_THREAD_CPUTIME_ID);;) {
		sleep_until((now_ns(CLOCK_MONOTONIC) / cycle_ns + 1) * cycle_ns);
		work_until(used_ns += work_ns);
	}
}

static void once(long index)
{
	long started_ns = now_ns(CLOCK_MONOTONIC);

	work_until(now_ns(CLOCK_THREAD_CPUTIME_ID) + work_ns);
	printf("%f\n", (double)(now_ns(CLOCK_MONOTONIC) - started_ns) / SECOND_NS);
	exit(0);
}

static const struct pattern {
	const char *name;
	int argc;
	void (*run)(long index);
} patterns[] = {
	{"busy", 3, busy}, {"pinned", 3, pinned}, {"sleepy", 5, sleepy}, {"bursts", 5, bursts},
	{"once", 5, once}, {},
}, *pattern = patterns;

static void *start_thread(void *index)
{
	pthread_barrier_wait(&all_started); // Or the first threads would slow the start of the rest.
	pattern->run((long)index);
	return NULL;
}

int main(int argc, char **argv)
{
	pthread_attr_t attributes;
	pthread_t thread;

	while (pattern->name && (argc != pattern->argc || strcmp(argv[1], pattern->name)))
		pattern++;
	long threads = pattern->name ? atol(argv[2]) : 0;
	if (argc == 5)
		work_ns = 1000 * atol(argv[3]), cycle_ns = 1000 * atol(argv[4]);
	if (threads < 1 || (argc == 5 && (work_ns < 1 || cycle_ns < work_ns)))
		errx(2, "usage: load busy|pinned THREADS, or load sleepy|bursts|once THREADS WORK_US CYCLE_US");
	if ((device = open("/dev/halt", O_RDONLY)) < 0)
		err(1, "/dev/halt");

	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	pthread_barrier_init(&all_started, NULL, threads);
	for (long index = 1; index < threads; index++)
		if ((errno = pthread_create(&thread, &attributes, start_thread, (void *)index)))
			err(1, "thread %ld", index);
	puts("started");
	fflush(stdout);
	start_thread(0);
}
