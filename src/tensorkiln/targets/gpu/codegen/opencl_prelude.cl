#pragma OPENCL FP_CONTRACT OFF
// OpenCL's char is signed, and its built-in functions take no `signed char`.
typedef char i8; typedef long i64; typedef ulong u64;
#define TK_KERNEL(x, y) __kernel __attribute__((reqd_work_group_size(x, y, 1))) void
#define TK_GLOBAL __global
#define TK_SHARED __local __attribute__((aligned(16)))
// OpenCL has no arithmetic on buffers, so a pointer is a buffer and an offset.
#define TK_PARAMETER(name) __global char *name##_buffer, long name##_offset
#define TK_ADDRESS(name) (name##_buffer + name##_offset)
#define TK_RESTRICT restrict
#define TK_BLOCK get_group_id(0)
#define TK_THREAD_X get_local_id(0)
#define TK_THREAD_Y get_local_id(1)
#define TK_BARRIER() barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define TK_COMMIT_COPIES()
#define TK_AWAIT_COPIES(pending)
#define TK_CLAIM(word, value) atomic_cmpxchg(word, 0, value)
#define TK_AS_FLOAT(bits) as_float((uint)(bits))
#define TK_AS_DOUBLE(bits) as_double((ulong)(bits))
#define TK_FLOAT_BITS(x) as_uint(x)
#define TK_DOUBLE_BITS(x) as_ulong(x)

#define TK_OF_i8(count) char##count
#define TK_OF_u8(count) uchar##count
#define TK_OF_i16(count) short##count
#define TK_OF_u16(count) ushort##count
#define TK_OF_i32(count) int##count
#define TK_OF_u32(count) uint##count
#define TK_OF_float(count) float##count
#define TK_VECTOR(type, count) TK_OF_##type(count)
#define TK_LANE(vector, number, digit) vector.s##digit
#define TK_LOAD(type, count, at) vload##count(0, at)
#define TK_STORE(type, count, at, lanes) vstore##count((TK_VECTOR(type, count))lanes, 0, at)
