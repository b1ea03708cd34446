/* Python has no memory barrier, which a ring that it shares with the kernel needs on ARM64. */
#include <stdatomic.h>

__attribute__((visibility("default"))) void aenv_fence(void)
{
    atomic_thread_fence(memory_order_seq_cst);
}
