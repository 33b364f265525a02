/* The inner loops, included by kernel.c once for each instruction set. */

TARGET static inline u64 ISA(sum_words)(const u8 *data, const u32 *keys, u64 count) {
    VECTOR sum = {0};
    u64 whole = count - count % WORDS;
    for (u64 word = 0; word < whole; word += WORDS) sum = ACCUMULATE(sum, data + 4 * word, keys + word);
    u64 total = TOTAL(sum);
    for (u64 word = whole; word < count; word++) total += (u64)load_word(data + 4 * word) * keys[word];
    return total;
}

/* Several distant blocks at a time: they share the loads of the keys, and keep more memory reads in flight. */
TARGET static inline __attribute__((always_inline)) u64 ISA(pass)(int copies, u8 *target, const u8 *data, u64 first,
                                                                  u64 count) {
    u64 total = 0, apart = count / STREAMS, ahead = prefetch_bytes;
    for (u64 block = 0; block < apart; block++) {
        VECTOR sums[STREAMS];
        memset(sums, 0, sizeof sums);
        for (u64 line = 0; line < BLOCK_WORDS; line += 16) {
#pragma GCC unroll 4
            for (u64 stream = 0; stream < STREAMS; stream++) {
                const u8 *from = data + (block + stream * apart) * BLOCK_BYTES + 4 * line;
                __builtin_prefetch(from + ahead);
                for (u64 word = 0; word < 16; word += WORDS) {
                    sums[stream] = ACCUMULATE(sums[stream], from + 4 * word, word_keys + line + word);
                    if (copies) STORE(target + (from - data) + 4 * word, from + 4 * word);
                }
            }
        }
#pragma GCC unroll 4
        for (u64 stream = 0; stream < STREAMS; stream++)
            total += block_key(first + block + stream * apart) * TOTAL(sums[stream]);
    }
    for (u64 block = apart * STREAMS; block < count; block++)
        total += block_key(first + block) * ISA(sum_words)(data + block * BLOCK_BYTES, word_keys, BLOCK_WORDS);
    u64 passed = apart * STREAMS * BLOCK_BYTES;
    if (copies) memcpy(target + passed, data + passed, count * BLOCK_BYTES - passed);
    return total;
}

TARGET static u64 ISA(sum_blocks)(const u8 *data, u64 first, u64 count) { return ISA(pass)(0, NULL, data, first, count); }

TARGET static u64 ISA(copy_blocks)(u8 *target, const u8 *data, u64 first, u64 count) {
    return ISA(pass)(1, target, data, first, count);
}

#undef ISA
#undef TARGET
#undef VECTOR
#undef ACCUMULATE
#undef TOTAL
#undef STORE
#undef WORDS
