/* A clock that stands still until the benchmark moves it. Preloaded into slurmctld, Slurm's commands and hpckit.
 *
 * The time of day is the 64-bit count of seconds in CLOCK_FILE. Work takes no time on it, so a result does not depend
 * on the speed or the load of the host. Monotonic clocks stay real.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#define CLOCK_FILE "/tmp/clock"
#define POLL_NANOSECONDS 10000000
#define MAX_POLLS 100
/* An earlier deadline is on a monotonic clock. */
#define EARLIEST_DATE 1000000000

typedef int (*timed_wait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);

static volatile int64_t *seconds;

static time_t now(void)
{
	if (!seconds) {
		int file = open(CLOCK_FILE, O_RDONLY);
		void *mapped = mmap(NULL, sizeof(int64_t), PROT_READ, MAP_SHARED, file, 0);

		if (mapped == MAP_FAILED)
			abort();
		close(file);
		seconds = mapped;
	}
	return *seconds;
}

time_t time(time_t *result)
{
	time_t moment = now();

	if (result)
		*result = moment;
	return moment;
}

int gettimeofday(struct timeval *result, void *zone)
{
	*result = (struct timeval){now(), 0};
	return 0;
}

int clock_gettime(clockid_t clock, struct timespec *result)
{
	if (clock != CLOCK_REALTIME)
		return syscall(SYS_clock_gettime, clock, result);
	*result = (struct timespec){now(), 0};
	return 0;
}

/* A signal that comes between two polls is lost, so this wakes its caller now and then, as POSIX allows. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *deadline)
{
	static timed_wait real_wait;

	if (!real_wait)
		real_wait = (timed_wait) dlsym(RTLD_NEXT, "pthread_cond_timedwait");
	if (deadline->tv_sec < EARLIEST_DATE)
		return real_wait(condition, mutex, deadline);
	for (int poll = 0; poll < MAX_POLLS; poll++) {
		struct timespec soon;
		int result;

		syscall(SYS_clock_gettime, CLOCK_REALTIME, &soon);
		soon.tv_nsec += POLL_NANOSECONDS;
		soon.tv_sec += soon.tv_nsec / 1000000000;
		soon.tv_nsec %= 1000000000;
		result = real_wait(condition, mutex, &soon);
		if (result != ETIMEDOUT || now() >= deadline->tv_sec)
			return result;
	}
	return 0;
}
