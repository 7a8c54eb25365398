// FlashAttention's forward pass for one head of f16. A warp takes 16 queries, and their keys in tiles from last to first.
#include <cuda_fp16.h>

__device__ float ex2(float x) { asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
__device__ float rcp(float x) { asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x)); return x; }
__device__ unsigned pair(half low, half high) { return __half_as_ushort(low) | unsigned(__half_as_ushort(high)) << 16; }

__device__ half at(const half* x, int row, int rows, int column) {
  return row < rows ? x[row * WIDTH + column] : __float2half(0);
}

__device__ void mma(float* d, const unsigned* a, const unsigned* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

extern "C" __global__ void flash(const half* q, const half* k, const half* v, float* y, int queries, int keys,
                                 float scale_log2, int causal) {
  const float lowest = __int_as_float(0xFF800000);
  int top = blockIdx.x * 16 + threadIdx.x / 4, own = threadIdx.x % 4 * 2;
  float o[WIDTH / 8][4] = {}, greatest[2] = {lowest, lowest}, total[2] = {};
  for (int first = (keys - 1) / TILE * TILE; first >= 0; first -= TILE) {
    float s[TILE / 8][4] = {};
#pragma unroll 1
    for (int n = 0; n < TILE / 8; n++) {
      for (int d = 0; d < WIDTH; d += 16) {
        unsigned a[4], b[2];
        for (int i = 0; i < 4; i++) {
          int row = top + i % 2 * 8, column = d + own + i / 2 * 8;
          a[i] = pair(at(q, row, queries, column), at(q, row, queries, column + 1));
          row = first + n * 8 + threadIdx.x / 4;
          b[i / 2] = pair(at(k, row, keys, column), at(k, row, keys, column + 1));
        }
        mma(s[n], a, b);
      }
      for (int i = 0; i < 4; i++) {
        int key = first + n * 8 + own + i % 2;
        if (key >= keys || (causal && key > top + i / 2 * 8)) s[n][i] = lowest;
      }
    }
    for (int r = 0; r < 2; r++) {
      float now = greatest[r];
#pragma unroll 1
      for (int n = 0; n < TILE / 8; n++) now = fmaxf(now, fmaxf(s[n][2 * r], s[n][2 * r + 1]));
      for (int distance = 2; distance; distance /= 2) now = fmaxf(now, __shfl_xor_sync(~0u, now, distance));
      float base = now == lowest ? 0 : now, factor = ex2(__fmul_rn(greatest[r] - base, scale_log2));
      greatest[r] = now;
#pragma unroll 1
      for (int i = 0; i < TILE / 4; i++) {
        float& p = s[i / 2][2 * r + i % 2];
        p = ex2(fmaf(p, scale_log2, -__fmul_rn(base, scale_log2)));
        total[r] = i ? __fadd_rn(total[r], p) : fmaf(total[r], factor, p);
      }
      for (int i = 0; i < WIDTH / 4; i++) o[i / 2][2 * r + i % 2] *= factor;
    }
#pragma unroll 1
    for (int j = 0; j < TILE / 16; j++) {
      unsigned a[4], b[2];
      for (int i = 0; i < 4; i++) {
        float* p = &s[2 * j + i / 2][i % 2 * 2];
        a[i] = pair(__float2half(p[0]), __float2half(p[1]));
      }
      for (int n = 0; n < WIDTH / 8; n++) {
        int key = first + j * 16 + own, column = n * 8 + threadIdx.x / 4;
        for (int i = 0; i < 2; i++) b[i] = pair(at(v, key + 8 * i, keys, column), at(v, key + 8 * i + 1, keys, column));
        mma(o[n], a, b);
      }
    }
  }
  for (int r = 0; r < 2; r++) {
    for (int distance = 2; distance; distance /= 2) total[r] += __shfl_xor_sync(~0u, total[r], distance);
    for (int i = 0; i < WIDTH / 4 && top + 8 * r < queries; i++)
      y[(top + 8 * r) * WIDTH + i / 2 * 8 + own + i % 2] = o[i / 2][2 * r + i % 2] * rcp(total[r]);
  }
}
