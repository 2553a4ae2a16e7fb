// All that differs between OpenCL C and CUDA C. Every kernel is written in what remains.
//
// A launch is a row of groups, each of GROUP_SIZE threads. The host defines GROUP_SIZE, and
// ELEMENT, the type of the values. Offsets are ints: the host refuses larger tensors.

#define WARP 32
#define WARPS (GROUP_SIZE / WARP)

#ifdef __OPENCL_VERSION__

#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
#endif

typedef long int64;
typedef ulong uint64;

#define KERNEL __kernel __attribute__((reqd_work_group_size(GROUP_SIZE, 1, 1))) void
#define BOUNDED_KERNEL(groups) KERNEL  // with registers for that many groups on a processor
#define FUNCTION static inline
#define GLOBAL __global
#define LOCAL __local   // of a pointer into a SHARED array
#define SHARED __local  // of an array that a group's threads share
#define ALIGNED(bytes) __attribute__((aligned(bytes)))
#define THREAD ((int)get_local_id(0))
#define GROUP ((int)get_group_id(0))
#define BARRIER() barrier(CLK_LOCAL_MEM_FENCE)
#define ATOMIC_ADD atomic_add
#define PREFETCH(address) prefetch((__global const int*)(address), 1)

#define BUFFER(name) __global char* name##_block, long name##_offset
#define SCRATCH(name) BUFFER(name)  // in which a group's threads read what the others wrote
#define ADDRESS(name) (name##_block + name##_offset)
#define SCRATCH_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)

#define BITS_OF as_uint
#define FLOAT_OF as_float

// A product that never merges with a sum.
FUNCTION float rounded_product(float a, float b) {
#pragma OPENCL FP_CONTRACT OFF
    return a * b;
}

FUNCTION float from_float16(unsigned short bits) { return vload_half(0, (const half*)&bits); }
FUNCTION unsigned short to_float16(float x) {
    unsigned short bits;
    vstore_half_rte(x, 0, (half*)&bits);
    return bits;
}

// Gives each thread of a warp `combine` over the values of all 32. The whole group must get here.
#define WARP_REDUCE(value, combine, scratch)                           \
    scratch[THREAD] = value;                                           \
    BARRIER();                                                         \
    for (int step = 1; step < 8; step++)                               \
        value = combine(value, scratch[THREAD ^ step]);                \
    BARRIER();                                                         \
    scratch[THREAD] = value;                                           \
    BARRIER();                                                         \
    value = scratch[THREAD & -WARP];                                   \
    for (int step = 8; step < WARP; step += 8)                         \
        value = combine(value, scratch[(THREAD & -WARP) + step]);      \
    BARRIER()
#define WARP_SCRATCH(name) SHARED ELEMENT name[GROUP_SIZE]

#else

typedef long long int64;
typedef unsigned long long uint64;

#define KERNEL extern "C" __global__ __launch_bounds__(GROUP_SIZE) void
#define BOUNDED_KERNEL(groups) extern "C" __global__ __launch_bounds__(GROUP_SIZE, groups) void
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define LOCAL
#define SHARED __shared__
#define ALIGNED(bytes) __align__(bytes)
#define THREAD ((int)threadIdx.x)
#define GROUP ((int)blockIdx.x)
#define BARRIER() __syncthreads()
#define ATOMIC_ADD atomicAdd
#define PREFETCH(address) asm volatile("prefetch.global.L1 [%0];" ::"l"(address))

#define BUFFER(name) char* __restrict__ name##_block
#define SCRATCH(name) char* name##_block
#define ADDRESS(name) name##_block
#define SCRATCH_BARRIER() __syncthreads()

#define BITS_OF __float_as_uint
#define FLOAT_OF __uint_as_float

FUNCTION float rounded_product(float a, float b) { return __fmul_rn(a, b); }

FUNCTION float from_float16(unsigned short bits) {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
}
FUNCTION unsigned short to_float16(float x) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return bits;
}

#define WARP_REDUCE(value, combine, scratch)         \
    for (int step = WARP / 2; step > 0; step /= 2)   \
        value = combine(value, __shfl_xor_sync(0xffffffffu, value, step))
#define WARP_SCRATCH(name)

#ifndef INFINITY
#define INFINITY __int_as_float(0x7f800000)
#endif
#ifndef NAN
#define NAN __int_as_float(0x7fffffff)
#endif

#endif

// A kernel declares a parameter with BUFFER, and gives it a type with one of these.
#define AS(type, name) ((GLOBAL type*)ADDRESS(name))
#define INPUT(type, name) GLOBAL const type* name = AS(const type, name)
#define OUTPUT(type, name) GLOBAL type* name = AS(type, name)

#define UNROLL _Pragma("unroll")
#define UNROLL_4 _Pragma("unroll 4")
#define ROLLED _Pragma("unroll 1")
#define FOR(index, count) UNROLL for (int index = 0; index < count; index++)
#define LANE (THREAD % WARP)
#define GLOBAL_THREAD (GROUP * GROUP_SIZE + THREAD)
#define GLOBAL_WARP (GROUP * WARPS + THREAD / WARP)
#define DIVIDE_UP(count, size) (((count) + (size) - 1) / (size))
#define SUM(a, b) ((a) + (b))

FUNCTION float from_bfloat16(unsigned short bits) { return FLOAT_OF((unsigned)bits << 16); }
FUNCTION unsigned short to_bfloat16(float x) {
    unsigned bits = BITS_OF(x);
    return x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Four neighbours, which move in one 128-bit instruction.
typedef struct ALIGNED(16) { ELEMENT at[4]; } Quad;

// Sizes or strides, fastest axis first. Unused axes have size 1.
#define MAX_RANK 8
typedef struct { int at[MAX_RANK]; } Axes;

// Where element number `index` of a row-major walk over `sizes` lies.
FUNCTION int locate(int index, Axes sizes, Axes strides) {
    int offset = 0;
    UNROLL for (int axis = 0; axis < MAX_RANK; axis++) {
        if (index < sizes.at[axis]) return offset + index * strides.at[axis];
        offset += index % sizes.at[axis] * strides.at[axis];
        index /= sizes.at[axis];
    }
    return offset;
}
