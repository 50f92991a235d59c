/* What must happen on a signal even while Python cannot run: Python runs its own handlers only
 * between bytecodes, and not at all after a crash. Python's table of handlers is left alone, so
 * a test that looks at it sees what it would see without the plugin. */
#define _GNU_SOURCE
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define GL_EXPORT __attribute__((visibility("default")))

#ifndef sigev_notify_thread_id /* glibc has the name only since 2.41 */
#define sigev_notify_thread_id _sigev_un._tid
#endif

/* A timer that signals the thread that made it, so that a blocking call there is interrupted. */
static int make_timer(timer_t *timer, int number) {
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = number};
    event.sigev_notify_thread_id = (pid_t)syscall(SYS_gettid);
    return !timer_create(CLOCK_MONOTONIC, &event, timer);
}

static struct timespec span(double seconds) {
    return (struct timespec){(time_t)seconds, (long)((seconds - (double)(time_t)seconds) * 1e9)};
}

static void set_timer(timer_t timer, double first, double interval) {
    struct itimerspec times = {.it_value = span(first), .it_interval = span(interval)};
    timer_settime(timer, 0, &times, NULL);
}

/* ---- SIGTERM: let Python write the reports, but end the process in time whatever it does ---- */

static pid_t terminating_pid;
static timer_t wake_python, deadline;
static double grace_seconds;
static volatile sig_atomic_t is_terminating;

static void on_termination(int number) {
    int saved = errno;
    struct itimerspec left = {0};
    if (getpid() == terminating_pid && !is_terminating) {
        is_terminating = 1;
        set_timer(deadline, grace_seconds, 0);
        set_timer(wake_python, 1e-3, 0.05); /* one that comes inside this handler interrupts no call */
    } else if (getpid() != terminating_pid || /* a forked child has no reports to write */
               timer_gettime(deadline, &left) || !(left.it_value.tv_sec || left.it_value.tv_nsec)) {
        signal(number, SIG_DFL);
        raise(number);
    }
    errno = saved;
}

/* Where SIGTERM has its default action, makes it send `wake` to this thread, and end the process
 * `seconds` later. A test that restores the default undoes this, so call it between tests. */
GL_EXPORT void gpuleak_catch_termination(int wake, double seconds) {
    struct sigaction action;
    if (sigaction(SIGTERM, NULL, &action) || action.sa_flags & SA_SIGINFO) return;
    if (action.sa_handler != SIG_DFL) return;
    if (terminating_pid != getpid()) {
        if (!make_timer(&wake_python, wake) || !make_timer(&deadline, SIGTERM)) return;
        terminating_pid = getpid();
    }
    grace_seconds = seconds;
    action = (struct sigaction){.sa_handler = on_termination, .sa_flags = SA_RESTART};
    sigaction(SIGTERM, &action, NULL);
}

GL_EXPORT void gpuleak_release_termination(void) {
    struct sigaction action;
    if (!sigaction(SIGTERM, NULL, &action) && action.sa_handler == on_termination)
        signal(SIGTERM, SIG_DFL);
}

/* ---- A repeat: interrupt it if it blocks, and say what happened if it is stuck or crashes ---- */

enum { CRASHES = 5, NOTE_BYTES = 2048 };
static const int crashes[CRASHES] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
static struct sigaction before_crashes[CRASHES], before_stuck;
static char crash_note[NOTE_BYTES], stuck_note[NOTE_BYTES];
static timer_t interrupt_timer, stuck_timer;
static pid_t watched_pid, watched_thread;
static int log_descriptor, stuck_signal, terminates_if_stuck;

static void say(char *note) {
    if (getpid() == watched_pid && write(log_descriptor, note, strlen(note))) note[0] = 0;
}

static void pass_on(const struct sigaction *action, int number, siginfo_t *info, void *context) {
    if (action->sa_flags & SA_SIGINFO)
        action->sa_sigaction(number, info, context);
    else if (action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN)
        action->sa_handler(number);
}

static void on_crash(int number, siginfo_t *info, void *context) {
    for (int i = 0; i < CRASHES; i++) {
        const struct sigaction copy = before_crashes[i], *earlier = &copy;
        if (crashes[i] != number) continue;
        if (copy.sa_flags & SA_RESETHAND) before_crashes[i] = (struct sigaction){.sa_handler = SIG_DFL};
        /* A handler that asks for the fault's address may well mend it, as a JVM's does. */
        if (!(earlier->sa_flags & SA_SIGINFO)) say(crash_note);
        if (!(earlier->sa_flags & SA_SIGINFO) && earlier->sa_handler == SIG_DFL) {
            signal(number, SIG_DFL);
            raise(number);
        }
        pass_on(earlier, number, info, context);
    }
}

static void on_stuck(int number, siginfo_t *info, void *context) {
    int saved = errno;
    say(stuck_note);
    pass_on(&before_stuck, number, info, context); /* faulthandler, which adds the stacks */
    if (terminates_if_stuck) raise(SIGTERM);
    errno = saved;
}

static void handle(int number, void (*handler)(int, siginfo_t *, void *), struct sigaction *saved) {
    struct sigaction now, action = {.sa_sigaction = handler};
    action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART | SA_NODEFER;
    if (!sigaction(number, &action, &now) && now.sa_sigaction != handler) *saved = now;
}

static void restore(int number, void (*handler)(int, siginfo_t *, void *), struct sigaction *saved) {
    struct sigaction now;
    if (!sigaction(number, NULL, &now) && now.sa_sigaction == handler) sigaction(number, saved, NULL);
}

/* From `seconds` on, sends `interrupt` to this thread every `grace` seconds. If two of those do
 * not end the repeat, sends `stuck` once, and with `terminates` SIGTERM too. */
GL_EXPORT void gpuleak_watch_repeat(int descriptor, const char *if_crashed, const char *if_stuck,
                                    int interrupt, int stuck, double seconds, double grace, int terminates) {
    pid_t thread = (pid_t)syscall(SYS_gettid);
    if (watched_thread != thread) {
        if (!make_timer(&interrupt_timer, interrupt) || !make_timer(&stuck_timer, stuck)) return;
        watched_pid = getpid();
        watched_thread = thread;
    }
    log_descriptor = descriptor;
    stuck_signal = stuck;
    terminates_if_stuck = terminates;
    strncpy(crash_note, if_crashed, NOTE_BYTES - 1);
    strncpy(stuck_note, if_stuck, NOTE_BYTES - 1);
    for (int i = 0; i < CRASHES; i++) handle(crashes[i], on_crash, &before_crashes[i]);
    handle(stuck, on_stuck, &before_stuck);
    set_timer(interrupt_timer, seconds, grace);
    set_timer(stuck_timer, seconds + 2 * grace, 0);
}

GL_EXPORT void gpuleak_end_repeat(void) {
    if (watched_pid != getpid()) return;
    set_timer(interrupt_timer, 0, 0);
    set_timer(stuck_timer, 0, 0);
    crash_note[0] = stuck_note[0] = 0;
    for (int i = 0; i < CRASHES; i++) restore(crashes[i], on_crash, &before_crashes[i]);
    restore(stuck_signal, on_stuck, &before_stuck);
}
