// Everything that ../kernels.py loads. An entry's first argument is the number of threads.
#ifndef _OPENMP
#error "on one thread these kernels would lose to PyTorch, so they need OpenMP"
#endif

#include "attention.h"
#include "matmul.h"
#include "rows.h"
