/* A backend for `--backend exec:./harness`: a float32 matmul, as a chain of fused multiply-adds.
 *
 *   cc -O2 -ffp-contract=off -o harness examples/exec/harness.c -lm
 *   emu verify matmul --inputs a=f32:8x64 b=f32:64x8 --target ieee --backend exec:./harness
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef struct {
    char file[64];
    size_t rows, columns;
    float *values;
} Matrix;

static void fail(const char *message) {
    fprintf(stderr, "harness: %s\n", message);
    exit(1);
}

static Matrix next_matrix(FILE *job) {
    Matrix m;
    if (fscanf(job, "%*s %*s %63s f32 2 %zu %zu", m.file, &m.rows, &m.columns) != 3) fail("expected an f32 matrix");
    if (!(m.values = calloc(m.rows * m.columns + 1, sizeof(float)))) fail("out of memory");
    return m;
}

static void load(Matrix m) {
    FILE *file = fopen(m.file, "rb");
    if (!file || fread(m.values, sizeof(float), m.rows * m.columns, file) != m.rows * m.columns) fail("cannot read");
    fclose(file);
}

static void save(const char *name, const void *data, size_t size) {
    FILE *file = fopen(name, "wb");
    if (!file || fwrite(data, 1, size, file) != size || fclose(file)) fail("cannot write");
}

int main(int count, char **arguments) {
    int version;
    FILE *job = count > 1 && chdir(arguments[1]) == 0 ? fopen("job.txt", "r") : NULL;
    if (!job || fscanf(job, "version %d target %*s", &version) != 1 || version != 1) fail("expected emu's folder");
    Matrix a = next_matrix(job), b = next_matrix(job), y = next_matrix(job);
    if (a.columns != b.rows || y.rows != a.rows || y.columns != b.columns) fail("expected y = a @ b");
    load(a);
    load(b);
    for (size_t i = 0; i < y.rows; i++)
        for (size_t j = 0; j < y.columns; j++)
            for (size_t k = 0; k < a.columns; k++) {
                float *sum = &y.values[i * y.columns + j];
                *sum = fmaf(a.values[i * a.columns + k], b.values[k * b.columns + j], *sum);
            }
    save(y.file, y.values, y.rows * y.columns * sizeof(float));
    const char facts[] = "{\"device\": \"this CPU\", \"compiler\": \"" __VERSION__ "\"}";
    save("provenance.json", facts, sizeof facts - 1);
    return 0;
}
