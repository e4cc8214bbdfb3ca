#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <random>
#include <vector>

#include "core/text.hpp"
#include "media/digest.hpp"
#include "media/resize.hpp"

namespace trelliq::test {
namespace {

using PixelBytes = std::vector<std::uint8_t>;

PixelBytes noise_picture(ImageSize size) {
  PixelBytes bytes(3 * size.height * size.width);
  for (std::uint64_t i = 0; i < bytes.size(); ++i) bytes[i] = i * i * 2654435761 >> 19;
  return bytes;
}

PixelBytes resized_picture(const PixelBytes& in, ImageSize from, ImageSize to, Filter filter) {
  PixelBytes out(3 * to.height * to.width);
  resize_rgb(in.data(), from, out.data(), to, filter);
  return out;
}

TEST(Resize, GivesTheBytesOfTorchvision) {
  struct Case {
    ImageSize from;
    ImageSize to;
    std::int64_t bilinear;
    std::int64_t bicubic;
  };
  // The checksums are of torchvision 0.29's transforms.v2.functional.resize(antialias=True).
  const std::vector<Case> cases = {
      {{1, 1}, {32, 32}, 114725655, 114725655},       {{2, 2}, {1, 1}, 689, 689},
      {{5, 7}, {32, 64}, 381136278, 380350763},       {{97, 131}, {28, 56}, 287223446, 287153850},
      {{40, 9}, {13, 50}, 127310299, 127348418},      {{30, 41}, {30, 17}, 83378093, 83377810},
      {{41, 30}, {64, 30}, 362070701, 362332222},     {{1, 3000}, {2, 448}, 161043295, 161026705},
      {{3000, 2}, {448, 28}, 2413571075, 2413596311}, {{1100, 1000}, {1056, 992}, 202315997730, 202289813020},
  };
  for (const auto& [from, to, bilinear, bicubic] : cases) {
    for (const Filter filter : {Filter::kBilinear, Filter::kBicubic}) {
      std::int64_t checksum = 0;
      for (int i = 0; const int byte : resized_picture(noise_picture(from), from, to, filter))
        checksum += byte * (i++ % 1009 + 1);
      EXPECT_EQ(checksum, filter == Filter::kBilinear ? bilinear : bicubic) << from.height << " x " << from.width;
    }
  }
}

TEST(Resize, KeepsAPlainColorAtAnySize) {
  const auto plain = [](ImageSize size) {
    PixelBytes bytes(3 * size.height * size.width);
    for (std::size_t i = 0; i < bytes.size(); ++i) bytes[i] = std::array{255, 0, 77}.at(i % 3);
    return bytes;
  };
  std::mt19937 random(1);  // NOLINT(*-msc*, bugprone-random-generator-seed): tests repeat.
  const auto side = [&] { return 1 + static_cast<int>(random() % 64 >> random() % 6); };
  for (int trial = 0; trial < 300; ++trial) {
    const ImageSize from = {side(), side()};
    const ImageSize to = {side(), side()};
    ASSERT_EQ(resized_picture(plain(from), from, to, trial % 2 == 0 ? Filter::kBilinear : Filter::kBicubic), plain(to))
        << concat(from.height, " x ", from.width, " to ", to.height, " x ", to.width);
  }
}

TEST(Resize, CopiesAtTheSameSize) {
  const PixelBytes in = noise_picture({9, 5});
  EXPECT_EQ(resized_picture(in, {9, 5}, {9, 5}, Filter::kBicubic), in);
}

TEST(Hasher, GivesThePublishedVectors) {
  // The key is the bytes 0 to 15, and each message counts up from 0 too.
  constexpr Hasher::Words kKey = {0x0706050403020100, 0x0F0E0D0C0B0A0908};
  PixelBytes message(63);
  std::iota(message.begin(), message.end(), 0);
  for (const auto& [size, expected] : {std::pair(0, "a3817f04ba25a8e66df67214c7550293"),
                                       {1, "da87c1d86b99af44347659119b22fc45"},
                                       {7, "a1f1ebbed8dbc153c0b84aa61ff08239"},
                                       {8, "3b62a9ba6258f5610f83e264f31497b4"},
                                       {15, "5493e99933b0a8117e08ec0f97cfc3d9"},
                                       {63, "5150d1772f50834a503e069a973fbd7c"}}) {
    std::string hex;
    for (const int byte :
         std::bit_cast<std::array<std::uint8_t, 16>>(Hasher(kKey).add_bytes(message.data(), size).digest())) {
      hex += {"0123456789abcdef"[byte / 16], "0123456789abcdef"[byte % 16]};
    }
    EXPECT_EQ(hex, expected) << size << " bytes";
  }
}

TEST(Hasher, IgnoresHowTheBytesAreDivided) {
  const PixelBytes bytes = noise_picture({10, 10});
  const Hasher::Words whole = Hasher().add_bytes(bytes.data(), bytes.size()).digest();
  for (std::size_t piece = 1; piece < 20; ++piece) {
    Hasher hasher;
    for (std::size_t at = 0; at < bytes.size(); at += piece) {
      EXPECT_NE(hasher.digest(), whole);
      hasher.add_bytes(&bytes[at], std::min(piece, bytes.size() - at)).add_bytes(nullptr, 0);
    }
    EXPECT_EQ(hasher.digest(), whole) << "in pieces of " << piece;
  }
  EXPECT_EQ(Hasher().add(std::uint16_t{0x6261}).add('c').digest(), Hasher().add_bytes("abc", 3).digest());
  EXPECT_NE(Hasher().digest(), Hasher(Hasher::Words{}).digest());
}

}  // namespace
}  // namespace trelliq::test
