#pragma once
#include "device.h"

void run_kernel(const std::function<void()>& thread, Index grid, unsigned block, bool backwards);
