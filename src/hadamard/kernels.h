// The kernel table of `hadamard` and `hadamard_pair`.
#pragma once

#include "core/kernel.h"
#include "hadamard/problem.h"

namespace treadle::hadamard {

KernelTable<Problem> kernels();

}  // namespace treadle::hadamard
