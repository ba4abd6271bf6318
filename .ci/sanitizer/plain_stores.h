// The sanitizers do not see streaming stores. They check these for bounds and for alignment.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>

#define _mm_stream_ps(target, value) void(*reinterpret_cast<__m128*>(target) = (value))
#define _mm256_stream_ps(target, value) void(*reinterpret_cast<__m256*>(target) = (value))
#define _mm512_stream_ps(target, value) void(*reinterpret_cast<__m512*>(target) = (value))
#endif
