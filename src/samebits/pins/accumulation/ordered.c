/* target[outer, row(i), column] += values[outer, i, column], or =, in the order of i.

   Each element of the target belongs to one part, and one thread does a part from its first index to its last. So
   the bits are those of a serial loop, however the parts are cut. It knows neither Python nor torch. */

#include <fenv.h>
#include <stdint.h>
#include <stdlib.h>

typedef int64_t i64;
typedef uint64_t u64;

enum {
    BLOCK = 1024,             /* indices that are sifted at a time */
    AHEAD = 24,               /* rows between a prefetch and its use */
    TILE = 128,               /* columns are cut at multiples of this, so no cut changes which are left to a loop's tail */
    WIDE = 32,                /* from here on, a row's work outweighs the sifting of its index */
    CACHED_BYTES = 4 << 20,   /* one thread is fastest for narrow rows in a target up to this */
    WORK_PER_THREAD = 32 << 10,
};

/* Strides count elements. The target is contiguous, and so is each index. */
typedef struct {
    void *target;
    const void *values;
    const i64 *const *indices, *sizes; /* one of each for every indexed dimension */
    i64 dims, count, outer, width;
    i64 outer_stride, stride, column_stride; /* of the values */
    i64 item_size, accumulate;
} Writes;

typedef struct {
    i64 from, to;
} Range;

typedef struct Work {
    Writes writes;
    const i64 *index; /* into the rows, from either end */
    i64 *merged;      /* where several indices are made one */
    i64 rows, outer_parts, column_parts, row_parts;
    void (*step)(struct Work *, i64 part);
    i64 parts, next, is_bad;
    fenv_t environment;
} Work;

static i64 min(i64 a, i64 b) { return a < b ? a : b; }
static i64 max(i64 a, i64 b) { return a > b ? a : b; }
static i64 from_start(i64 index, i64 size) { return index + (size & (index >> 63)); }

static Range share(i64 total, i64 part, i64 parts) {
    i64 each = total / parts, extra = total % parts;
    return (Range){part * each + min(part, extra), (part + 1) * each + min(part + 1, extra)};
}

static void check_indices(Work *work, i64 part) {
    Range own = share(work->writes.count, part, work->parts);
    u64 signs = 0, *merged = (u64 *)work->merged;
    for (i64 dim = 0; dim < work->writes.dims; dim++) {
        const i64 *index = work->writes.indices[dim], size = work->writes.sizes[dim];
        for (i64 i = own.from; i < own.to; i++) signs |= ((u64)index[i] + size) | ((u64)size - 1 - index[i]);
        if (merged)
            for (i64 i = own.from; i < own.to; i++) merged[i] = (dim ? merged[i] * size : 0) + from_start(index[i], size);
    }
    if (signs >> 63) __atomic_store_n(&work->is_bad, 1, __ATOMIC_RELAXED);
}

/* Notes which of a block's indices are of our rows, without a branch: it would be mispredicted half the time. */
static i64 sift(const i64 *index, i64 count, i64 size, Range own, i64 *restrict rows, int *restrict places) {
    i64 found = 0;
    for (int i = 0; i < count; i++) {
        i64 row = from_start(index[i], size);
        rows[found] = row, places[found] = i;
        found += (u64)(row - own.from) < (u64)(own.to - own.from);
    }
    return found;
}

#define DEFINE_WRITE(name, Type, WRITE)                                                                             \
    static void name(const Work *work, i64 outer, Range own, Range columns) {                                       \
        const Writes *w = &work->writes;                                                                            \
        const i64 size = work->rows, width = w->width, stride = w->stride, step = w->column_stride;                 \
        const i64 count = w->count, length = columns.to - columns.from, *index = work->index;                       \
        Type *restrict target = (Type *)w->target + outer * size * width + columns.from;                            \
        const Type *restrict values = (const Type *)w->values + outer * w->outer_stride + columns.from * step;      \
        if (width == 1 && work->row_parts == 1) {                                                                   \
            for (i64 i = 0; i < count; i++) target[from_start(index[i], size)] WRITE values[i * stride];            \
            return;                                                                                                 \
        }                                                                                                           \
        i64 rows[BLOCK + AHEAD] = {0};                                                                              \
        int places[BLOCK];                                                                                          \
        for (i64 first = 0; first < count; first += BLOCK, values += BLOCK * stride) {                              \
            i64 found = sift(index + first, min(BLOCK, count - first), size, own, rows, places);                    \
            if (width == 1)                                                                                         \
                for (i64 i = 0; i < found; i++) target[rows[i]] WRITE values[places[i] * stride];                   \
            else                                                                                                    \
                for (i64 i = 0; i < found; i++) {                                                                   \
                    Type *restrict to = target + rows[i] * width;                                                   \
                    const Type *restrict from = values + places[i] * stride;                                        \
                    __builtin_prefetch(target + rows[i + AHEAD] * width, 1);                                        \
                    if (step == 1)                                                                                  \
                        for (i64 column = 0; column < length; column++) to[column] WRITE from[column];              \
                    else                                                                                            \
                        for (i64 column = 0; column < length; column++) to[column] WRITE from[column * step];       \
                }                                                                                                   \
        }                                                                                                           \
    }

DEFINE_WRITE(add_floats, float, +=)
DEFINE_WRITE(add_doubles, double, +=)
DEFINE_WRITE(store_1, uint8_t, =)
DEFINE_WRITE(store_2, uint16_t, =)
DEFINE_WRITE(store_4, uint32_t, =)
DEFINE_WRITE(store_8, uint64_t, =)

static void write_part(Work *work, i64 part) {
    const Writes *w = &work->writes;
    Range rows = share(work->rows, part % work->row_parts, work->row_parts);
    part /= work->row_parts;
    Range tiles = share(w->width / TILE, part % work->column_parts, work->column_parts);
    Range columns = {tiles.from * TILE, tiles.to == w->width / TILE ? w->width : tiles.to * TILE};
    Range outers = share(w->outer, part / work->column_parts, work->outer_parts);
    i64 item = w->item_size;
    void (*write)(const Work *, i64, Range, Range) =
        w->accumulate ? (item == 4 ? add_floats : add_doubles)
                      : (item == 1 ? store_1 : item == 2 ? store_2 : item == 4 ? store_4 : store_8);
    for (i64 outer = outers.from; outer < outers.to; outer++) write(work, outer, rows, columns);
}

static void take_parts(void *argument) {
    Work *work = argument;
    fenv_t own; /* the caller alone may be set to flush denormals */
    fegetenv(&own);
    fesetenv(&work->environment);
    for (i64 part; (part = __atomic_fetch_add(&work->next, 1, __ATOMIC_RELAXED)) < work->parts;) work->step(work, part);
    fesetenv(&own);
}

/* The signature of GOMP_parallel, which every OpenMP runtime offers. */
typedef void (*Pool)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);

static void share_out(Work *work, void (*step)(Work *, i64), i64 parts, i64 threads, Pool pool) {
    work->step = step, work->parts = parts, work->next = 0;
    if (parts > 1) pool(take_parts, work, threads, 0); /* asking for fewer would resize the pool */
    else step(work, 0);
}

/* Returns 0, having written nothing, if an index is out of range or memory is short. No size may be zero. */
int samebits_write_in_order(const Writes *w, i64 threads, Pool pool) {
    Work work = {*w, .index = w->indices[0], .rows = 1};
    for (i64 dim = 0; dim < w->dims; dim++) work.rows *= w->sizes[dim];
    if (w->dims > 1 && !(work.index = work.merged = malloc(w->count * sizeof(i64)))) return 0;
    fegetenv(&work.environment);
    if (!pool) threads = 1;
    share_out(&work, check_indices, max(1, min(threads, w->count / WORK_PER_THREAD)), threads, pool);

    /* Cuts between rows come last: each such part reads all indices, and a hot row burdens one of them. */
    i64 useful = max(1, min(threads, w->outer * w->count * w->width / WORK_PER_THREAD));
    int rows_pay = w->width >= WIDE || work.rows * w->width * w->item_size > CACHED_BYTES;
    work.outer_parts = min(useful, w->outer);
    work.column_parts = max(1, min(useful / work.outer_parts, w->width / TILE));
    work.row_parts = rows_pay ? min(useful / work.outer_parts / work.column_parts, work.rows) : 1;
    if (!work.is_bad) share_out(&work, write_part, work.outer_parts * work.column_parts * work.row_parts, threads, pool);
    free(work.merged);
    return !work.is_bad;
}
