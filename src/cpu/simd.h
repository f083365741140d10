// The whole vector vocabulary, for files that are built once per instruction set.
#pragma once

#include "cpu/convert.h"
#include "cpu/element.h"
#include "cpu/exp.h"
#include "cpu/memory.h"
#include "cpu/vector.h"
