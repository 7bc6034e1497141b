// float64 in integer arithmetic, for OpenCL devices that have none.
// Arithmetic, square roots and conversions round as IEEE 754 does. The other functions work with
// 63 bits, and are within an ulp, but for erfc and for very large or small powers, within 8.

typedef struct { u64 bits; } f64;

// m * 2^e, where the top bit of m is set unless it is zero. Its last bit is set if any was lost,
// so that rounding it is rounding once. An infinity is a number too large to be brought back.
typedef struct { u64 m; int e, negative; } tk_real;

#define TK_TOP 0x8000000000000000UL
#define TK_INFINITY 0x7FF0000000000000UL
#define TK_FAR 20000
#define TK_NAN f64_of_bits(0x7FF8000000000000UL)
#define TK_ONE f64_of_bits(0x3FF0000000000000UL)
#define TK_LN2_HIGH tk_scaled(0xB17217F7D1UL, -40, 0)
#define TK_LN2_LOW tk_scaled(0xCF79ABC9E3B39803UL, -104, 0)

static f64 f64_of_bits(u64 bits) { f64 x = {bits}; return x; }
static u64 f64_bits(f64 x) { return x.bits; }
static f64 f64_neg(f64 x) { return f64_of_bits(x.bits ^ TK_TOP); }
static f64 f64_abs(f64 x) { return f64_of_bits(x.bits & ~TK_TOP); }
static bool tk_is_nan(f64 x) { return f64_abs(x).bits > TK_INFINITY; }
static bool tk_is_infinite(f64 x) { return f64_abs(x).bits == TK_INFINITY; }
static bool tk_is_finite(f64 x) { return f64_abs(x).bits < TK_INFINITY; }
static bool tk_is_zero(f64 x) { return f64_abs(x).bits == 0; }
static bool tk_any_nan(f64 a, f64 b) { return tk_is_nan(a) || tk_is_nan(b); }
static int tk_exponent(f64 x) { return (int)(f64_abs(x).bits >> 52) - 1023; }
static f64 tk_with_sign(f64 size, f64 x) { return f64_of_bits(size.bits | (x.bits & TK_TOP)); }

static i64 tk_rank(f64 x) { return x.bits >> 63 ? -(i64)f64_abs(x).bits : (i64)x.bits; }
static bool f64_eq(f64 a, f64 b) { return !tk_any_nan(a, b) && tk_rank(a) == tk_rank(b); }
static bool f64_lt(f64 a, f64 b) { return !tk_any_nan(a, b) && tk_rank(a) < tk_rank(b); }
static bool f64_le(f64 a, f64 b) { return !tk_any_nan(a, b) && tk_rank(a) <= tk_rank(b); }
static f64 f64_larger(f64 a, f64 b) { return f64_lt(a, b) || tk_is_nan(a) ? b : a; }

// Between formats. Each is given by the bits of its fraction and the bias of its exponent.

static tk_real tk_scaled(u64 m, int e, int negative) {
  const int gap = m ? (int)clz(m) : 0;
  tk_real x = {m << gap, m ? e - gap : -TK_FAR, negative};
  return x;
}

static tk_real tk_integer(i64 n) { return tk_scaled(abs(n), 0, n < 0); }

static tk_real tk_unpacked(u64 bits, int kept, int bias) {
  const int top = 2 * bias + 1, field = (int)(bits >> kept) & top, negative = bits >> kept > top;
  const u64 m = (bits & ((1UL << kept) - 1)) | (u64)(field != 0) << kept;
  return tk_scaled(m, field == top ? TK_FAR : max(field, 1) - bias - kept, negative);
}

static u64 tk_rounded(u64 m, int dropped) {
  if (dropped > 64) return 0;
  const u64 whole = m >> 1 >> (dropped - 1), rest = m << (64 - dropped);
  return whole + (rest > TK_TOP || (rest == TK_TOP && (whole & 1)));
}

static u64 tk_packed(tk_real x, int kept, int bias) {
  const int top = 2 * bias + 1, field = x.e + 63 + bias;
  const u64 sign = (u64)(x.negative * (top + 1)) << kept;
  if (field >= top) return sign | (u64)top << kept;
  // The leading bit, and a carry out of the fraction, each add one to the exponent.
  return sign | (((u64)max(field - 1, 0) << kept) + tk_rounded(x.m, 63 - kept + max(1 - field, 0)));
}

static tk_real tk_open(f64 x) { return tk_unpacked(x.bits, 52, 1023); }
static f64 tk_close(tk_real x) { return f64_of_bits(tk_packed(x, 52, 1023)); }

static f64 f64_of_int(i64 n) { return tk_close(tk_integer(n)); }
static f64 f64_of_uint(u64 n) { return tk_close(tk_scaled(n, 0, 0)); }
static f64 f64_of_float(float x) {
  return x != x ? TK_NAN : tk_close(tk_unpacked(as_uint(x), 23, 127));
}
static float f64_to_float(f64 x) {
  return as_float(tk_is_nan(x) ? 0x7FC00000U : (uint)tk_packed(tk_open(x), 23, 127));
}

// Both need a number that is in the integer's range.
static u64 f64_to_uint(f64 x) { const tk_real r = tk_open(x); return r.e <= -64 ? 0 : r.m >> -r.e; }
static i64 f64_to_int(f64 x) { return (i64)(x.bits >> 63 ? 0 - f64_to_uint(x) : f64_to_uint(x)); }

// Arithmetic.

static u64 tk_shifted(u64 m, int by) { return by > 63 ? m != 0 : m >> by | (m << (64 - by) != 0); }
static tk_real tk_minus(tk_real x) { x.negative ^= 1; return x; }
static tk_real tk_ldexp(tk_real x, int by) { return tk_scaled(x.m, x.e + by, x.negative); }

static tk_real tk_sum(tk_real a, tk_real b) {
  const bool is_sorted = a.e > b.e || (a.e == b.e && a.m >= b.m);
  const tk_real large = is_sorted ? a : b, small = is_sorted ? b : a;
  const u64 x = tk_shifted(large.m, 1), y = tk_shifted(small.m, 1 + large.e - small.e);
  const u64 m = a.negative == b.negative ? x + y : x - y;
  return tk_scaled(m, large.e + 1, m ? large.negative : a.negative & b.negative);
}

static tk_real tk_plus(tk_real x, int n) { return tk_sum(x, tk_integer(n)); }

static tk_real tk_product(tk_real a, tk_real b) {
  return tk_scaled(mul_hi(a.m, b.m) | (a.m * b.m != 0), a.e + b.e + 64, a.negative ^ b.negative);
}

static tk_real tk_quotient(tk_real a, tk_real b) {
  u64 m = 0, rest = a.m, carry = 0;
  for (int n = 0; n < 64; ++n) {
    const bool fits = carry || rest >= b.m;
    rest -= fits ? b.m : 0;
    m = m << 1 | fits, carry = rest >> 63, rest <<= 1;
  }
  return tk_scaled(m | (rest || carry), a.e - b.e - 63, a.negative ^ b.negative);
}

// For the small divisors of a series, in two steps and not 64.
static tk_real tk_divided(tk_real x, u64 n) {
  const tk_real first = tk_scaled(x.m / n, x.e, x.negative);
  return x.m ? tk_scaled(first.m | (x.m % n << (x.e - first.e)) / n, first.e, x.negative) : x;
}

static f64 f64_add(f64 a, f64 b) {
  if (tk_any_nan(a, b) || (tk_is_infinite(a) && b.bits == f64_neg(a).bits)) return TK_NAN;
  return tk_close(tk_sum(tk_open(a), tk_open(b)));
}

static f64 f64_mul(f64 a, f64 b) {
  const bool has_zero = tk_is_zero(a) || tk_is_zero(b);
  if (tk_any_nan(a, b) || (has_zero && (tk_is_infinite(a) || tk_is_infinite(b)))) return TK_NAN;
  return tk_close(tk_product(tk_open(a), tk_open(b)));
}

static f64 f64_div(f64 a, f64 b) {
  if (tk_is_zero(b)) return f64_mul(a, tk_with_sign(f64_of_bits(TK_INFINITY), b));
  if (tk_any_nan(a, b) || (tk_is_infinite(a) && tk_is_infinite(b))) return TK_NAN;
  return tk_close(tk_quotient(tk_open(a), tk_open(b)));
}

static f64 f64_sub(f64 a, f64 b) { return f64_add(a, f64_neg(b)); }
static f64 f64_fma(f64 a, f64 b, f64 c) { return f64_add(f64_mul(a, b), c); }

static f64 f64_rem(f64 a, f64 b) {
  if (!tk_is_finite(a) || tk_is_nan(b) || tk_is_zero(b)) return TK_NAN;
  if (f64_abs(a).bits < f64_abs(b).bits) return a;
  const tk_real x = tk_open(a), y = tk_open(b);
  const u64 divisor = y.m >> 11;
  u64 rest = (x.m >> 11) % divisor;
  for (int gap = x.e - y.e; gap > 0; gap -= 11) rest = (rest << min(gap, 11)) % divisor;
  return tk_close(tk_scaled(rest, y.e + 11, x.negative));
}

// To 58 bits.
static tk_real tk_short_root(tk_real x) {
  u64 digits = x.m >> (x.e & 1), root = 0, rest = 0;
  for (int n = 0; n < 58; ++n, digits <<= 2) {
    rest = rest << 2 | digits >> 62;
    const bool fits = rest > root << 2;
    rest -= fits ? (root << 2) + 1 : 0;
    root = root << 1 | fits;
  }
  return tk_scaled(root << 1 | (rest != 0), (x.e + (x.e & 1)) / 2 - 27, 0);
}

static tk_real tk_root(tk_real x) {
  const tk_real near = tk_short_root(x);
  return x.m ? tk_ldexp(tk_sum(near, tk_quotient(x, near)), -1) : x;
}

static f64 f64_sqrt(f64 x) {
  if (tk_is_zero(x)) return x;
  return x.bits > TK_INFINITY ? TK_NAN : tk_close(tk_short_root(tk_open(x)));
}

static f64 f64_trunc(f64 x) {
  const int e = tk_exponent(x);
  return e > 51 ? x : f64_of_bits(x.bits & (e < 0 ? TK_TOP : ~0UL << (52 - e)));
}

static f64 f64_floor(f64 x) {
  const f64 whole = f64_trunc(x);
  return f64_lt(x, whole) ? f64_sub(whole, TK_ONE) : whole;
}

static f64 f64_ceil(f64 x) { return f64_neg(f64_floor(f64_neg(x))); }

static f64 f64_round(f64 x) {
  const tk_real r = tk_open(x);
  return tk_exponent(x) > 51 ? x : tk_close(tk_scaled(tk_rounded(r.m, -r.e), 0, r.negative));
}

// Exponentials and logarithms.

// exp(x) - 1, for x up to a half in size.
static tk_real tk_exp_series(tk_real x) {
  tk_real total = tk_integer(1);
  for (int n = 17; n > 1; --n) total = tk_plus(tk_divided(tk_product(total, x), n), 1);
  return tk_product(total, x);
}

static tk_real tk_exp(tk_real x) {
  if (x.e + 63 > 10) return tk_scaled(1, x.negative ? -TK_FAR : TK_FAR, 0);
  const tk_real octaves = tk_product(x, tk_scaled(0xB8AA3B295C17F0BBUL, -63, 0));
  const int whole = (int)tk_rounded(octaves.m, -octaves.e) * (x.negative ? -1 : 1);
  x = tk_sum(x, tk_product(tk_integer(-whole), TK_LN2_HIGH));
  x = tk_sum(x, tk_product(tk_integer(-whole), TK_LN2_LOW));
  return tk_ldexp(tk_plus(tk_exp_series(x), 1), whole);
}

static tk_real tk_expm1(tk_real x) { return x.e < -64 ? tk_exp_series(x) : tk_plus(tk_exp(x), -1); }

// log(1 + x) as 2 atanh(x / (2 + x)), for x from -1/4 to 1/2.
static tk_real tk_log_series(tk_real x) {
  const tk_real s = tk_quotient(x, tk_plus(x, 2)), square = tk_product(s, s);
  tk_real total = tk_integer(0);
  for (int n = 27; n > 0; n -= 2)
    total = tk_sum(tk_divided(tk_integer(2), n), tk_product(total, square));
  return tk_product(total, s);
}

// Of a number that is not negative.
static tk_real tk_log(tk_real x) {
  if (!x.m || x.e > TK_FAR / 2) return tk_scaled(1, TK_FAR, !x.m);
  const int whole = x.e + 63 + (x.m >> 62 == 3);
  tk_real total = tk_log_series(tk_plus(tk_ldexp(x, -whole), -1));
  total = tk_sum(total, tk_product(tk_integer(whole), TK_LN2_LOW));
  return tk_sum(total, tk_product(tk_integer(whole), TK_LN2_HIGH));
}

static tk_real tk_log1p(tk_real x) { return x.e < -65 ? tk_log_series(x) : tk_log(tk_plus(x, 1)); }

static f64 f64_exp(f64 x) { return tk_is_nan(x) ? x : tk_close(tk_exp(tk_open(x))); }
static f64 f64_expm1(f64 x) { return tk_is_nan(x) ? x : tk_close(tk_expm1(tk_open(x))); }

static f64 f64_log(f64 x) {
  return f64_le(f64_of_bits(0), x) ? tk_close(tk_log(tk_open(x))) : TK_NAN;
}

static f64 f64_log1p(f64 x) {
  return f64_le(f64_neg(TK_ONE), x) ? tk_close(tk_log1p(tk_open(x))) : TK_NAN;
}

static f64 f64_pow(f64 x, f64 y) {
  if (tk_is_zero(y) || x.bits == TK_ONE.bits) return TK_ONE;
  const bool is_whole = f64_eq(f64_trunc(y), y), is_negative = x.bits >> 63;
  if (tk_any_nan(x, y) || (is_negative && !is_whole && tk_is_finite(x) && !tk_is_zero(x)))
    return TK_NAN;
  tk_real power = tk_exp(tk_product(tk_open(y), tk_log(tk_open(f64_abs(x)))));
  power.negative = is_negative && is_whole && tk_exponent(y) < 53 && (f64_to_uint(y) & 1);
  return tk_close(power);
}

// Hyperbolic functions. An odd function is worked out for the size of its operand.

static tk_real tk_size(f64 x) { return tk_open(f64_abs(x)); }
static f64 tk_odd(tk_real y, f64 x) { return tk_is_nan(x) ? x : tk_with_sign(tk_close(y), x); }

static f64 f64_sinh(f64 x) {
  const tk_real t = tk_expm1(tk_size(x));
  return tk_odd(tk_ldexp(tk_sum(t, tk_quotient(t, tk_plus(t, 1))), -1), x);
}

static f64 f64_cosh(f64 x) {
  const tk_real t = tk_exp(tk_size(x));
  return tk_odd(tk_ldexp(tk_sum(t, tk_quotient(tk_integer(1), t)), -1), f64_abs(x));
}

static f64 f64_tanh(f64 x) {
  const tk_real t = tk_expm1(tk_ldexp(tk_size(x), 1));
  return tk_odd(tk_quotient(t, tk_plus(t, 2)), x);
}

static f64 f64_asinh(f64 x) {
  const tk_real t = tk_size(x), square = tk_product(t, t);
  const tk_real excess = tk_quotient(square, tk_plus(tk_root(tk_plus(square, 1)), 1));
  return tk_odd(tk_log1p(tk_sum(t, excess)), x);
}

static f64 f64_acosh(f64 x) {
  if (!f64_le(TK_ONE, x)) return TK_NAN;
  const tk_real t = tk_plus(tk_open(x), -1);
  return tk_close(tk_log1p(tk_sum(t, tk_root(tk_product(t, tk_plus(t, 2))))));
}

static f64 f64_atanh(f64 x) {
  if (!f64_le(f64_abs(x), TK_ONE)) return TK_NAN;
  const tk_real t = tk_size(x), gap = tk_plus(tk_minus(t), 1);
  if (!gap.m) return tk_with_sign(f64_of_bits(TK_INFINITY), x);
  return tk_odd(tk_ldexp(tk_log1p(tk_quotient(tk_ldexp(t, 1), gap)), -1), x);
}

// The error function.

static tk_real tk_erf_slope(tk_real x) {
  const tk_real two_over_root_pi = tk_scaled(0x906EBA8214DB688DUL, -63, 0);
  return tk_product(two_over_root_pi, tk_exp(tk_minus(tk_product(x, x))));
}

// By a series whose terms all have one sign.
static tk_real tk_erf(tk_real x) {
  if (x.e + 63 > 2) return tk_scaled(1, 0, x.negative);
  const tk_real twice = tk_ldexp(tk_product(x, x), 1);
  tk_real term = x, total = x;
  for (int n = 3; term.m && term.e > total.e - 64; n += 2) {
    term = tk_divided(tk_product(term, twice), n);
    total = tk_sum(total, term);
  }
  return tk_product(total, tk_erf_slope(x));
}

static f64 f64_erf(f64 x) { return tk_odd(tk_erf(tk_size(x)), x); }

// From 1 on, 1 - erf(x) would cancel, so it is a continued fraction.
static f64 f64_erfc(f64 a) {
  const tk_real x = tk_open(a);
  if (tk_is_nan(a)) return a;
  if (f64_lt(a, TK_ONE)) return tk_close(tk_plus(tk_minus(tk_erf(x)), 1));
  tk_real total = x;
  for (int n = 24 + (256 >> 2 * min(tk_exponent(a), 4)); n > 0; --n)
    total = tk_sum(x, tk_quotient(tk_scaled(n, -1, 0), total));
  return tk_close(tk_quotient(tk_erf_slope(x), tk_ldexp(total, 1)));
}

// Trigonometric functions.

// The bits of 2 / pi, with 128 before the point.
__constant u64 tk_quarter_turns[] = {
    0, 0, 0xA2F9836E4E441529UL, 0xFC2757D1F534DDC0UL,
    0xDB6295993C439041UL, 0xFE5163ABDEBBC561UL, 0xB7246E3A424DD2E0UL, 0x06492EEA09D1921CUL,
    0xFE1DEB1CB129A73EUL, 0xE88235F52EBB4484UL, 0xE99C7026B45F7E41UL, 0x3991D639835339F4UL,
    0x9C845F8BBDF9283BUL, 0x1FF897FFDE05980FUL, 0xEF2F118B5A0A6D1FUL, 0x6D367ECF27CB09B7UL,
    0x4F463F669E5FEA2DUL, 0x7527BAC7EBE5F17BUL, 0x3D0739F78A5292EAUL, 0x6BFB5FB11F8D5D08UL,
};

static u64 tk_turn_bits(int first) {
  const int word = first / 64, bit = first % 64;
  return tk_quarter_turns[word] << bit | tk_quarter_turns[word + 1] >> 1 >> (63 - bit);
}

// sin(|a| + quarters * pi / 2). However large a is, only 192 bits of 2 / pi bear on its angle.
static tk_real tk_sine(f64 a, int quarters) {
  tk_real x = tk_size(a);
  if (tk_exponent(a) >= -1 && tk_is_finite(a)) {
    const u64 upper = tk_turn_bits(x.e + 126), middle = tk_turn_bits(x.e + 190);
    const u64 low = x.m * middle + mul_hi(x.m, tk_turn_bits(x.e + 254));
    const u64 high = x.m * upper + mul_hi(x.m, middle) + (low < x.m * middle);
    const u64 nearest = (high + (1UL << 61)) >> 62, rest = high - (nearest << 62);
    const int is_short = rest >> 63;
    x = tk_sum(tk_scaled(is_short ? ~rest : rest, -62, is_short),
               tk_scaled(is_short ? ~low : low, -126, is_short));
    x = tk_product(x, tk_scaled(0xC90FDAA22168C235UL, -63, 0));
    quarters += (int)nearest;
  }
  const tk_real step = tk_minus(tk_product(x, x));
  tk_real total = tk_integer(1);
  for (int n = 21 - (quarters & 1); n > 1; n -= 2)
    total = tk_plus(tk_divided(tk_product(total, step), n * (n - 1)), 1);
  if (!(quarters & 1)) total = tk_product(total, x);
  return quarters & 2 ? tk_minus(total) : total;
}

static tk_real tk_sin(f64 x) { return tk_sine(x, x.bits >> 63 ? 2 : 0); }
static f64 f64_sin(f64 x) { return tk_is_finite(x) ? tk_close(tk_sin(x)) : TK_NAN; }
static f64 f64_cos(f64 x) { return tk_is_finite(x) ? tk_close(tk_sine(x, 1)) : TK_NAN; }

static f64 f64_tan(f64 x) {
  return tk_is_finite(x) ? tk_close(tk_quotient(tk_sin(x), tk_sine(x, 1))) : TK_NAN;
}

// Of a point in the first quadrant. Halving the angle three times makes its series short.
static tk_real tk_angle(tk_real x, tk_real y) {
  for (int n = 0; n < 3; ++n) x = tk_sum(x, tk_root(tk_sum(tk_product(x, x), tk_product(y, y))));
  const tk_real slope = tk_quotient(y, x), step = tk_minus(tk_product(slope, slope));
  tk_real total = tk_integer(0);
  for (int n = 29; n > 0; n -= 2)
    total = tk_sum(tk_divided(tk_integer(8), n), tk_product(total, step));
  return tk_product(total, slope);
}

static f64 f64_atan(f64 x) { return tk_odd(tk_angle(tk_integer(1), tk_size(x)), x); }

static f64 f64_asin(f64 x) {
  if (!f64_le(f64_abs(x), TK_ONE)) return TK_NAN;
  const tk_real t = tk_size(x);
  return tk_odd(tk_angle(tk_root(tk_product(tk_plus(tk_minus(t), 1), tk_plus(t, 1))), t), x);
}

static f64 f64_acos(f64 x) {
  if (!f64_le(f64_abs(x), TK_ONE)) return TK_NAN;
  const tk_real t = tk_open(x);
  return tk_close(tk_ldexp(tk_angle(tk_root(tk_plus(t, 1)), tk_root(tk_plus(tk_minus(t), 1))), 1));
}
