// Draws from the restricted head. Unlike a library's product, this gives a row the same bits in any batch.
#include "operators.h"
#include "parallel.h"
#include "simd.h"

namespace dualcast {
namespace {

constexpr int64_t kTaskTokens = 32;  // Their weights stay in cache while every row passes.
constexpr int64_t kTaskRows = 16;

// The first token whose cumulative probability exceeds `uniform`, or else the last possible one.
int64_t draw(const float* probs, int64_t size, float uniform) {
  double cumulative = 0;
  int64_t token = 0;
  for (int64_t next = 0; next < size; ++next) {
    if (probs[next] == 0) continue;
    token = next;
    cumulative += probs[next];
    if (cumulative > uniform) break;
  }
  return token;
}

}  // namespace

void head_sample(const float* hidden, int64_t rows, const Head& head, const float* uniforms, int64_t* tokens,
                 float* probs, int threads) {
  const Loops& loops = active_loops();
  parallel_for(ceil_div(head.tokens, kTaskTokens), threads, [&](int64_t task) {
    loops.logits(hidden, rows, head, task * kTaskTokens, std::min(head.tokens, (task + 1) * kTaskTokens),
                 probs);
  });
  parallel_for(ceil_div(rows, kTaskRows), threads, [&](int64_t task) {
    for (int64_t row = task * kTaskRows; row < std::min(rows, (task + 1) * kTaskRows); ++row) {
      float* values = probs + row * head.tokens;
      if (uniforms == nullptr) tokens[row] = std::max_element(values, values + head.tokens) - values;
      loops.softmax(values, head.tokens);
      if (uniforms != nullptr) tokens[row] = draw(values, head.tokens, uniforms[row]);
    }
  });
}

}  // namespace dualcast
