/* The speed limit for a fingerprint: read every byte once, and do next to nothing with it. */

#include <stdint.h>

typedef uint64_t line __attribute__((vector_size(32), aligned(1)));

static inline uint64_t read_streams(const line *data, uint64_t size, const int streams) {
    line sums[4] = {{0}};
    uint64_t apart = size / sizeof(line) / streams;
    for (uint64_t i = 0; i + 1 < apart; i += 2)
        for (int stream = 0; stream < streams; stream++)
            sums[stream] ^= data[stream * apart + i] ^ data[stream * apart + i + 1];
    line sum = sums[0] ^ sums[1] ^ sums[2] ^ sums[3];
    return sum[0] ^ sum[1] ^ sum[2] ^ sum[3];
}

uint64_t read_one_stream(const line *data, uint64_t size) { return read_streams(data, size, 1); }

uint64_t read_four_streams(const line *data, uint64_t size) { return read_streams(data, size, 4); }
