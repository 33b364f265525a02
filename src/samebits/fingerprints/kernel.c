/* The keyed sum of definition.py. A plain shared library: it knows neither Python nor torch. */

#include <pthread.h>
#include <sched.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "the kernel reads little-endian words"
#endif

typedef uint8_t u8;
typedef uint32_t u32;
typedef uint64_t u64;

enum {
    BLOCK_WORDS = 256,
    BLOCK_BYTES = 4 * BLOCK_WORDS,
    STREAMS = 4,
    GATHER_BYTES = 16 << 10,
    BYTES_PER_NEW_THREAD = 4 << 20, /* below these, a thread costs more than it saves */
    BYTES_PER_POOL_THREAD = 128 << 10,
    LARGEST_SHARE = 4 << 20,
    COPY_SHARE = 1 << 20,
    MAX_THREADS = 64,
    MAX_DIMS = 64,
};

static u64 prefetch_bytes = 512;

/* One spare key, because the vector code also loads from one word further on. */
static u32 word_keys[BLOCK_WORDS + 1] __attribute__((aligned(64)));

static inline u32 mix(u32 x, int bits) {
    static const u32 multipliers[] = {0x9E3779B1u, 0x85EBCA6Bu, 0xC2B2AE35u};
    for (int round = 0; round < 3; round++) {
        x = (x * multipliers[round] + 1) & ((1u << bits) - 1);
        x ^= x >> (bits / 2);
    }
    return x;
}

static inline u64 block_key(u64 block) {
    return (u64)mix(block, 31) << 33 | (u64)mix(block + (block >> 23) * 0x9E3779B1u, 23) << 10 | 1;
}

static inline u32 load_word(const u8 *data) {
    u32 word;
    memcpy(&word, data, sizeof word);
    return word;
}

/* Each instruction set supplies seven macros, and kernel_loops.h makes its loops from them. */

#define ISA(name) name##_scalar
#define TARGET
#define VECTOR u64
#define ACCUMULATE(sum, data, keys) ((sum) + (u64)load_word(data) * *(keys))
#define TOTAL(sum) (sum)
#define STORE(to, from) memcpy(to, from, 4)
#define WORDS 1
#include "kernel_loops.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static int is_zen5_or_later(void) {
    unsigned version, unused;
    if (!__builtin_cpu_is("amd") || !__get_cpuid(1, &version, &unused, &unused, &unused)) return 0;
    return (version >> 8 & 0xF) + (version >> 20 & 0xFF) >= 26; /* the family, in two fields */
}

/* The multiplication reads the low word of each 64-bit lane, so odd words are shifted down. */
#define ISA(name) name##_avx2
#define TARGET __attribute__((target("avx2")))
TARGET static inline __m256i accumulate_avx2(__m256i sum, const u8 *data, const u32 *keys) {
    __m256i words = _mm256_loadu_si256((const void *)data);
    __m256i even = _mm256_mul_epu32(words, _mm256_loadu_si256((const void *)keys));
    __m256i odd = _mm256_mul_epu32(_mm256_srli_epi64(words, 32), _mm256_loadu_si256((const void *)(keys + 1)));
    return _mm256_add_epi64(sum, _mm256_add_epi64(even, odd));
}
#define VECTOR __m256i
#define ACCUMULATE accumulate_avx2
#define TOTAL(sum) ((u64)(sum)[0] + (u64)(sum)[1] + (u64)(sum)[2] + (u64)(sum)[3])
#define STORE(to, from) _mm256_stream_si256((void *)(to), _mm256_loadu_si256((const void *)(from)))
#define WORDS 8
#include "kernel_loops.h"

#define ISA(name) name##_avx512
#define TARGET __attribute__((target("avx512f")))
TARGET static inline __m512i accumulate_avx512(__m512i sum, const u8 *data, const u32 *keys) {
    __m512i words = _mm512_loadu_si512(data), factors = _mm512_loadu_si512(keys);
    __m512i even = _mm512_mul_epu32(words, factors);
    __m512i odd = _mm512_mul_epu32(_mm512_srli_epi64(words, 32), _mm512_srli_epi64(factors, 32));
    return _mm512_add_epi64(sum, _mm512_add_epi64(even, odd));
}
#define VECTOR __m512i
#define ACCUMULATE accumulate_avx512
#define TOTAL(sum) \
    ((u64)(sum)[0] + (u64)(sum)[1] + (u64)(sum)[2] + (u64)(sum)[3] + (u64)(sum)[4] + (u64)(sum)[5] + \
     (u64)(sum)[6] + (u64)(sum)[7])
#define STORE(to, from) _mm512_stream_si512((void *)(to), _mm512_loadu_si512(from))
#define WORDS 16
#include "kernel_loops.h"

#elif defined(__aarch64__)
#include <arm_neon.h>

#define ISA(name) name##_neon
#define TARGET
static inline uint64x2_t accumulate_neon(uint64x2_t sum, const u8 *data, const u32 *keys) {
    uint32x4_t words = vreinterpretq_u32_u8(vld1q_u8(data)), factors = vld1q_u32(keys);
    return vmlal_high_u32(vmlal_u32(sum, vget_low_u32(words), vget_low_u32(factors)), words, factors);
}
#define VECTOR uint64x2_t
#define ACCUMULATE accumulate_neon
#define TOTAL vaddvq_u64
#define STORE(to, from) memcpy(to, from, 16)
#define WORDS 4
#include "kernel_loops.h"
#endif

static struct {
    const char *name;
    u64 (*words)(const u8 *data, const u32 *keys, u64 count);
    u64 (*blocks)(const u8 *data, u64 first, u64 count);
    u64 (*copy)(u8 *target, const u8 *data, u64 first, u64 count);
} isa;

#define SELECT(suffix, supported)                    \
    if ((supported) && strcmp(name, #suffix) == 0) { \
        isa.name = #suffix;                          \
        isa.words = sum_words_##suffix;              \
        isa.blocks = sum_blocks_##suffix;            \
        isa.copy = copy_blocks_##suffix;             \
        return 1;                                    \
    }

/* Returns 0, and changes nothing, if this processor lacks the instruction set. */
int samebits_select_isa(const char *name) {
    SELECT(scalar, 1)
#if defined(__x86_64__)
    __builtin_cpu_init();
    SELECT(avx2, __builtin_cpu_supports("avx2"))
    SELECT(avx512, __builtin_cpu_supports("avx512f"))
#elif defined(__aarch64__)
    SELECT(neon, 1)
#endif
    return 0;
}

const char *samebits_isa(void) { return isa.name; }

__attribute__((constructor)) static void initialize(void) {
    for (u32 word = 0; word < BLOCK_WORDS; word++) word_keys[word] = mix(word, 22) << 10 | mix(word, 8) << 1 | 1;
    (void)(samebits_select_isa("avx512") || samebits_select_isa("avx2") || samebits_select_isa("neon") ||
           samebits_select_isa("scalar"));
#if defined(__x86_64__)
    /* At the usual distance, a Zen 5 reads memory a quarter slower. */
    if (is_zen5_or_later()) prefetch_bytes = 2048;
#endif
}

static inline u64 min(u64 a, u64 b) { return a < b ? a : b; }

/* Bytes that lie within one block, `offset` bytes from its start; without the block's key. */
static u64 sum_within_block(const u8 *data, u64 size, u64 offset) {
    u64 sum = 0, end = offset + size;
    for (; offset < end && offset % 4; offset++) sum += ((u64)*data++ << 8 * (offset % 4)) * word_keys[offset / 4];
    u64 words = (end - offset) / 4;
    sum += isa.words(data, word_keys + offset / 4, words);
    data += 4 * words;
    for (offset += 4 * words; offset < end; offset++) sum += ((u64)*data++ << 8 * (offset % 4)) * word_keys[offset / 4];
    return sum;
}

static u64 sum_at(const u8 *data, u64 size, u64 position) {
    u64 sum = 0;
    while (size) {
        u64 block = position / BLOCK_BYTES, offset = position % BLOCK_BYTES, taken;
        if (offset == 0 && size >= BLOCK_BYTES) {
            taken = size - size % BLOCK_BYTES;
            sum += isa.blocks(data, block, size / BLOCK_BYTES);
        } else {
            taken = min(size, BLOCK_BYTES - offset);
            sum += block_key(block) * sum_within_block(data, taken, offset);
        }
        data += taken, position += taken, size -= taken;
    }
    return sum;
}

/* Reads memory once. Whole blocks go past the cache, which takes a target that is aligned to its lines. */
static u64 copy_at(u8 *target, const u8 *data, u64 size, u64 position) {
    u64 sum = 0;
    while (size) {
        u64 offset = position % BLOCK_BYTES, taken;
        if (offset == 0 && size >= BLOCK_BYTES && (uintptr_t)target % 64 == 0) {
            taken = size - size % BLOCK_BYTES;
            sum += isa.copy(target, data, position / BLOCK_BYTES, size / BLOCK_BYTES);
        } else {
            taken = min(size, offset ? BLOCK_BYTES - offset : GATHER_BYTES);
            sum += sum_at(data, taken, position);
            memcpy(target, data, taken);
        }
        target += taken, data += taken, position += taken, size -= taken;
    }
    __atomic_thread_fence(__ATOMIC_SEQ_CST);
    return sum;
}

u64 samebits_sum(const u8 *data, u64 size) { return sum_at(data, size, 0); }

/* A strided tensor, without copying it whole. `layout` is its item size and number of dimensions, then a size
   and a stride in bytes for each dimension. There is at least one dimension, and no size is zero. */
u64 samebits_sum_strided(const u8 *data, const u64 *layout) {
    u64 item = layout[0], outer = layout[1] - 1, index[MAX_DIMS] = {0};
    const u64 *dims = layout + 2, length = dims[2 * outer], stride = dims[2 * outer + 1];
    u8 gathered[GATHER_BYTES];
    u64 sum = 0, position = 0, filled = 0;
    for (;;) {
        if (stride == item && length * item >= BLOCK_BYTES) {
            sum += sum_at(data, length * item, position);
            position += length * item;
        } else {
            for (u64 done = 0; done < length;) {
                u64 count = min(length - done, (GATHER_BYTES - filled) / item);
                const u8 *from = data + done * stride;
                u8 *to = gathered + filled;
#define GATHER(size) for (u64 i = 0; i < count; i++) memcpy(to + i * (size), from + i * stride, size)
                if (stride == item) memcpy(to, from, count * item);
                else if (item == 4) GATHER(4);
                else if (item == 2) GATHER(2);
                else if (item == 8) GATHER(8);
                else GATHER(item);
                done += count, filled += count * item;
                if (filled + item > GATHER_BYTES) {
                    sum += sum_at(gathered, filled, position);
                    position += filled, filled = 0;
                }
            }
        }
        u64 dim = outer;
        for (; dim > 0 && ++index[dim - 1] == dims[2 * dim - 2]; dim--) {
            data -= (index[dim - 1] - 1) * dims[2 * dim - 1];
            index[dim - 1] = 0;
        }
        if (dim == 0) return sum + sum_at(gathered, filled, position);
        data += dims[2 * dim - 1];
    }
}

typedef struct {
    u64 address, size, position;
} Span;

/* The spans, laid end to end and cut into equal shares, which threads take one after another. */
typedef struct {
    const Span *spans;
    const u64 *targets; /* where each is copied to, if anywhere */
    u64 total, share, *next, *sums, *done;
} Work;

static void take_shares(void *argument) {
    Work *work = argument;
    u64 span = 0, span_start = 0, at;
    while ((at = __atomic_fetch_add(work->next, work->share, __ATOMIC_RELAXED)) < work->total) {
        for (u64 end = min(at + work->share, work->total); at < end;) {
            while (span_start + work->spans[span].size <= at) span_start += work->spans[span++].size;
            const Span *within = &work->spans[span];
            u64 offset = at - span_start, size = min(within->size - offset, end - at);
            const u8 *data = (const u8 *)(uintptr_t)within->address + offset;
            u64 position = within->position + offset;
            u64 sum = work->targets ? copy_at((u8 *)(uintptr_t)work->targets[span] + offset, data, size, position)
                                    : sum_at(data, size, position);
            __atomic_fetch_add(&work->sums[span], sum, __ATOMIC_RELAXED);
            if (work->done) __atomic_fetch_add(work->done, size, __ATOMIC_RELEASE);
            at += size;
        }
    }
}

static void *take_shares_in_thread(void *work) {
    take_shares(work);
    return NULL;
}

/* The signature of GOMP_parallel, which every OpenMP runtime offers. */
typedef void (*Pool)(void (*function)(void *), void *argument, unsigned threads, unsigned flags);

/* Without a pool, threads last for one call, so a fork inherits none. */
static void share_out(Work *work, u64 count, u64 threads, Pool pool) {
    for (u64 i = 0; i < count; i++) work->total += work->spans[i].size;
    u64 useful = min(threads, work->total / (pool ? BYTES_PER_POOL_THREAD : BYTES_PER_NEW_THREAD));
    if (!work->share)
        work->share = useful < 2 ? work->total + 1
                                 : min(LARGEST_SHARE, (work->total / useful / BLOCK_BYTES + 1) * BLOCK_BYTES);
    if (useful < 2) {
        take_shares(work);
        return;
    }
    if (pool) {
        pool(take_shares, work, threads, 0); /* asking for fewer would resize the pool */
        return;
    }
    pthread_t handles[MAX_THREADS];
    u64 started = 0;
    while (started + 1 < min(useful, MAX_THREADS) && !pthread_create(&handles[started], NULL, take_shares_in_thread, work))
        started++;
    take_shares(work);
    while (started) pthread_join(handles[--started], NULL);
}

/* Adds each span's sum to its entry in `sums`. */
void samebits_sum_spans(const Span *spans, u64 count, u64 *sums, u64 threads, Pool pool) {
    share_out(&(Work){.spans = spans, .next = &(u64){0}, .sums = sums}, count, threads, pool);
}

/* Also copies each span to its target. Calls that are given the same `progress`, the bytes taken and those done,
   share the work, so one can join another. None returns before all of it is done. */
void samebits_copy_spans(const Span *spans, u64 count, u64 *sums, const u64 *targets, u64 *progress, u64 threads,
                         Pool pool) {
    Work work = {spans, targets, .share = COPY_SHARE, .next = progress, .sums = sums, .done = progress + 1};
    share_out(&work, count, threads, pool);
    while (__atomic_load_n(work.done, __ATOMIC_ACQUIRE) < work.total) sched_yield();
}

u64 samebits_sum_threaded(const u8 *data, u64 size, u64 threads, Pool pool) {
    u64 sum = 0;
    samebits_sum_spans(&(Span){(uintptr_t)data, size, 0}, 1, &sum, threads, pool);
    return sum;
}
