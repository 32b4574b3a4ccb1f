// Part of simd.cpp: makes a chunk of GGUF's blocks look like one of affine weights, whose kernels then multiply it.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

// What is added to a table's values, to make them unsigned bytes.
constexpr int kTableZero = 128;

// Writes [group][scale, bias][row]. A bias also takes away the zero of the codes.
HWY_INLINE void decode_records(const BlockForm& form, const std::byte* stored, float* out) {
  const auto* halves = reinterpret_cast<const uint16_t*>(stored);
  const hn::Rebind<uint16_t, decltype(kWide)> narrow_bits;
  const hn::Rebind<hwy::float16_t, decltype(kWide)> narrow_floats;
  const hn::RebindToSigned<decltype(kWide)> integers;
  const int planes = form.planes();
  const int groups = kStripColumns / form.group;
  const Wide zero =
      hn::Set(kWide, static_cast<float>(form.codes == BlockForm::Codes::kLinear ? -form.zero : -kTableZero));
  for (int row = 0; row < kPanelRows; row += kWideLanes) {
    const auto half = [&](int at) HWY_ATTR {
      return hn::PromoteTo(kWideBits, hn::LoadU(narrow_bits, halves + at * kPanelRows + row));
    };
    const auto f16 = [&](int at) HWY_ATTR {
      const auto* values = reinterpret_cast<const hwy::float16_t*>(halves + at * kPanelRows + row);
      return hn::PromoteTo(kWide, hn::LoadU(narrow_floats, values));
    };
    const auto step = [&](int index) HWY_ATTR {
      const unsigned bit = 16 * planes + index * form.step_bits;
      WideBits bits = half(static_cast<int>(bit / 16));
      if (bit % 16 + form.step_bits > 16) bits = hn::Or(bits, hn::ShiftLeft<16>(half(static_cast<int>(bit / 16 + 1))));
      return hn::And(hn::ShiftRightSame(bits, static_cast<int>(bit % 16)),
                     hn::Set(kWideBits, (1U << form.step_bits) - 1));
    };
    const auto value_of = [&](WideBits bits) HWY_ATTR { return hn::ConvertTo(kWide, hn::BitCast(integers, bits)); };
    const auto put = [&](int group, Wide scale, Wide offset) HWY_ATTR {
      hn::Store(scale, kWide, out + 2 * group * kPanelRows + row);
      hn::Store(hn::MulAdd(scale, zero, offset), kWide, out + (2 * group + 1) * kPanelRows + row);
    };
    if (form.step_bits == 0) {
      for (int group = 0; group < groups; ++group)
        put(group, f16(group * planes), form.has_offsets ? f16(2 * group + 1) : hn::Zero(kWide));
      continue;
    }
    const Wide unit = hn::Mul(f16(0), hn::Set(kWide, form.step_unit()));
    const Wide base = hn::Mul(unit, hn::Set(kWide, form.step_base));
    const Wide offset_unit = hn::Neg(f16(planes - 1));
    for (int group = 0; group < groups; ++group) {
      WideBits steps = step(group * planes);
      if (form.step_odd != 0)
        steps = hn::Or(form.step_gain == 2 ? hn::Add(steps, steps) : steps, hn::Set(kWideBits, 1));
      put(group, hn::MulAdd(unit, value_of(steps), base),
          form.has_offsets ? hn::Mul(offset_unit, value_of(step(2 * group + 1))) : hn::Zero(kWide));
    }
  }
}

// A grid's codes as words of nibbles, [run][row]. Its record is not at the panel's end, so loads may start in it.
inline void look_up_grid(const BlockForm& stored_form, const std::byte* chunk, uint32_t* out) {
  const BlockForm form = stored_form;  // a copy, which the stores cannot alias
  const BlockTables& tables = block_tables();
  const auto* record = reinterpret_cast<const uint16_t*>(chunk);
  const std::byte* codes = chunk + 2 * kPanelRows * form.record_halves();
  for (int row = 0; row < kPanelRows; ++row, codes += form.code_bytes()) {
    const auto half = [&](int at) { return uint32_t{record[at * kPanelRows + row]}; };
    for (unsigned run = 0, end = form.bits; run < kStripColumns / kGridRun; ++run, end += form.bits) {
      uint64_t window = 0;
      memcpy(&window, codes + (end + 7) / 8 - sizeof window, sizeof window);
      const auto code = static_cast<uint32_t>(window << (-end % 8) >> (64 - form.bits));
      out[run * kPanelRows + row] = form.nibbles(tables, code, half, static_cast<int>(run));
    }
  }
}

// From `words` words of nibbles for each row, twice as many of bytes.
inline void look_up_table(const BlockForm& form, const uint32_t* nibbles, int words, uint32_t* out) {
  alignas(16) uint8_t values[16];
  for (int at = 0; at < 16; ++at)
    values[at] = static_cast<uint8_t>(block_tables().values[static_cast<int>(form.table)][at] + kTableZero);
#if HWY_TARGET == HWY_SCALAR
  const auto look_up = [&](WideBits codes) {
    uint32_t bytes = 0;
    for (int at = 0; at < 32; at += 8) bytes |= uint32_t{values[hn::GetLane(codes) >> at & 15]} << at;
    return hn::Set(kWideBits, bytes);
  };
#else
  const auto table = hn::LoadDup128(hn::Repartition<uint8_t, decltype(kWide)>(), values);
  const auto look_up = [&](WideBits codes) HWY_ATTR { return WideBits{hn::TableLookupBytes(table, codes)}; };
#endif
  const auto spread = [](WideBits half) HWY_ATTR {
    const WideBits bytes = hn::And(hn::Or(half, hn::ShiftLeft<8>(half)), hn::Set(kWideBits, 0x00FF00FFU));
    return hn::And(hn::Or(bytes, hn::ShiftLeft<4>(bytes)), hn::Set(kWideBits, 0x0F0F0F0FU));
  };
  for (int word = 0; word < words; ++word, nibbles += kPanelRows, out += 2 * kPanelRows) {
    for (int row = 0; row < kPanelRows; row += kWideLanes) {
      const WideBits both = hn::Load(kWideBits, nibbles + row);
      hn::Store(look_up(spread(hn::And(both, hn::Set(kWideBits, 0xFFFFU)))), kWideBits, out + row);
      hn::Store(look_up(spread(hn::ShiftRight<16>(both))), kWideBits, out + kPanelRows + row);
    }
  }
}

// The codes of a table or a grid, as those of 8-bit affine weights.
inline void widen_strip(const PanelLayout& layout, const std::byte* chunk, int columns, uint32_t* out) {
  alignas(64) uint32_t from_grid[kStripColumns / kGridRun * kPanelRows];
  if (layout.has_grid()) look_up_grid(layout.form, chunk, from_grid);
  const auto* stored = reinterpret_cast<const uint32_t*>(chunk + layout.chunk_scale_bytes());
  look_up_table(layout.form, layout.has_grid() ? from_grid : stored, columns / 8, out);
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
