// /dev/halt lets a thread be busy in the guest at almost no cost to the host.
//
// ioctl(fd, 0, ns) halts the caller's CPU until the next interrupt, or for at most ns if that isn't
// 0. The caller stays the CPU's running task, so the scheduler charges it for the time, while QEMU
// has nothing to emulate. It is preempted or throttled as usual on its way back to user space.
#include <linux/fs.h>
#include <linux/hrtimer.h>
#include <linux/miscdevice.h>
#include <linux/module.h>
#include <linux/sched.h>

static enum hrtimer_restart only_interrupt(struct hrtimer *timer)
{
	return HRTIMER_NORESTART;
}

static long halt_ioctl(struct file *file, unsigned int command, unsigned long limit_ns)
{
	struct hrtimer limit;

	hrtimer_init_on_stack(&limit, CLOCK_MONOTONIC, HRTIMER_MODE_REL_PINNED);
	limit.function = only_interrupt;

	// With interrupts off until the halt, none can come just before it and be slept through.
	local_irq_disable();
	if (limit_ns)
		hrtimer_start(&limit, limit_ns, HRTIMER_MODE_REL_PINNED);
	if (need_resched())
		local_irq_enable();
	else
		safe_halt();

	hrtimer_cancel(&limit);
	destroy_hrtimer_on_stack(&limit);
	return 0;
}

static const struct file_operations halt_operations = {
	.owner = THIS_MODULE,
	.unlocked_ioctl = halt_ioctl,
};

static struct miscdevice halt_device = {
	.minor = MISC_DYNAMIC_MINOR,
	.name = "halt",
	.fops = &halt_operations,
	.mode = 0666,
};

module_misc_device(halt_device);
MODULE_LICENSE("GPL"); // The kernel exports its timers only to such modules.
