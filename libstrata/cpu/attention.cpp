#include "cpu/attention.h"

namespace strata::cpu {

Runner prepare_attend(const strata_op& op) {
  return [&op, a = Attention(op)](const Step& step) {
    a.with_cell([&]<class Cell>(Cell) {
      step.for_rows(2 * op.in[1].width, [&](int row) {
        for (uint32_t head = 0; head < op.key_heads; ++head) {
          uint8_t* key = a.key(step.span(row), head, step.position(row));
          write_cell<Cell>(key, at(op.in[1], row) + head * a.width, a.width);
          if (a.to_values) write_cell<Cell>(key + a.to_values, at(op.in[2], row) + head * a.width, a.width);
        }
      });
    });
    if (!op.out.width) return;
    attend_by_rows(a, step);
    attend_by_tiles(a, step);
  };
}

Runner prepare_attend_all(const strata_op& op) {
  return [a = Attention(op)](const Step& step) { attend_all_by_tiles(a, step); };
}

}  // namespace strata::cpu
