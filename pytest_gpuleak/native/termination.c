/* Python runs a signal handler only between bytecodes, so one for SIGTERM would keep alive a
 * process that hangs in native code. This puts a deadline in front of that handler. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <time.h>

#define GL_EXPORT __attribute__((visibility("default")))

static void (*python_handler)(int);
static struct itimerspec grace;
static timer_t timer;
static volatile sig_atomic_t armed;

static void on_termination(int number) {
    int saved = errno;
    struct itimerspec left;
    if (!armed) {
        armed = !timer_settime(timer, 0, &grace, NULL);
    } else if (!timer_gettime(timer, &left) && !left.it_value.tv_sec && !left.it_value.tv_nsec) {
        signal(number, SIG_DFL);
        raise(number);
    }
    python_handler(number);
    errno = saved;
}

/* Ends the process that long after a SIGTERM, unless the handler has been replaced by then. */
GL_EXPORT void gpuleak_limit_termination(int seconds) {
    struct sigevent again = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGTERM};
    struct sigaction action;
    if (sigaction(SIGTERM, NULL, &action) || action.sa_flags & SA_SIGINFO) return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    if (!python_handler && timer_create(CLOCK_MONOTONIC, &again, &timer)) return;
    grace.it_value.tv_sec = seconds;
    python_handler = action.sa_handler;
    action.sa_handler = on_termination;
    sigaction(SIGTERM, &action, NULL);
}
