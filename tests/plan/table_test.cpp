#include "plan/table.h"

#include <gmock/gmock.h>
#include <rapidcheck.h>

#include <sstream>

#include "plan/csv.h"
#include "plan/devices.h"
#include "plan/table_lookup.h"
#include "plan/table_review.h"
#include "support/refusal.h"

namespace moekit::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

const std::string kHeader =
    "format_version,device,experts,top_k,hidden,inter,format,activation,tokens,kernel1,kernel2,time_us,"
    "error\n";

TableRow local_row(const std::string& kernel, double time_us, int tokens = 8) {
  const LayerSpec spec({.experts = 4, .top_k = 2, .hidden = 64, .inter = 32});
  return {.key = {device_model(Device::cpu()), LayerKey::of(spec, 4), tokens},
          .first = {.kernel = kernel},
          .second = {.kernel = kernel},
          .time_us = time_us};
}

TEST(Table, ReadsTheSameAsSpreadsheetsSaveIt) {
  const std::string clean = table_text(
      parse_table(
          "t",
          kHeader + "1,A GPU,8,2,4096,512,bf16,\"clamped_swiglu:beta=1,limit=7\",64,a.b,a.b,12.5,0.001\n")
          .rows);
  for (const std::string text :
       {"\xEF\xBB\xBF"
        "Format Version;Device;Experts;TopK;Hidden;Inter;Format;Activation;Tokens;Kernel1;Kernel2;Time "
        "us;Error;;\r\n"
        "1;A\u00A0GPU\u00A0;8;2;4096;512;BF16;clamped_swiglu:limit=7.0,beta=1;64;a.b;a.b;12,5;1,00E-03;;\r\n;"
        ";;;\r\n",
        "My "
        "table\n\ntokens\tformat_version\tdevice\texperts\ttop_"
        "k\thidden\tinter\tformat\tactivation\tkernel1\tkernel2\ttime_us\terror\n"
        "64.0\t1\t\"A GPU\"\t8\t2\t4096\t512\tbf16\tclamped_swiglu:beta=1,limit=7\t a.b "
        "\ta.b\t12.50\t1E-3"}) {
    EXPECT_EQ(table_text(parse_table("t", text).rows), clean);
  }
}

TEST(Table, NamesTheRowAndTheCauseOfAFault) {
  const std::pair<std::string, const char*> cases[] = {
      {"", "t is empty"},
      {std::string("\xFF\xFEh\0i\0", 6), "not UTF-8"},
      {"a,b\n1,2\n", "has no header"},
      {"experts,top_k,hidden,inter\n8,2,64,64\n", "has shapes but no times"},
      {"hidden,inter,time_us\n", "lacks the column format_version"},
      {"hidden,inter,Hidden\n", "the column Hidden twice"},
      {kHeader + "2,GPU,8,2,64,64,bf16,swiglu,1,a.b,a.b,5,0\n", "t:2: the table has format version 2"},
      {kHeader + "\r\n1,GPU,8,2,\"4,096\",64,bf16,swiglu,1,a.b,a.b,5,0\n",
       "t:3: hidden must be a plain number"},
      {kHeader + "1,GPU,8,2,4.000,64,bf16,swiglu,1,a.b,a.b,5,0\n", "hidden must be a whole number"},
      {kHeader + "1,GPU,8,2,64,64,bf16,swiglu,1,a.b,a.b,nan,0\n", "time_us must be a plain number"},
      {kHeader + "1,GPU,8,2,64,64,bf16,swiglu,1,a.b,a.b,1", "t:2: the row ends early"},
      {kHeader + "1,GPU,8,2,64,64,bf16,swiglu,1,a.b,a.b,12,5,0\n", "the row has 14 fields"},
      {kHeader + "1,\"GPU,8\n", "quotation mark"},
      {kHeader + std::string(kMaxCsvRows + 1, '\n'), "more than 250000 rows"}};
  for (const auto& [text, cause] : cases) {
    EXPECT_TRUE(refuses([&table = text] { parse_table("t", table); }, cause));
  }
}

TEST(Table, TextStaysTextInASpreadsheet) {
  const std::vector<std::string> fields = {"=1+1", "-2.5", "@x", "a,\"b\""};
  EXPECT_EQ(csv_line(fields), "'=1+1,-2.5,'@x,\"a,\"\"b\"\"\"\n");
}

TEST(Table, AnyRowSurvivesBeingWrittenAndRead) {
  const auto property = [] {
    const auto text =
        rc::gen::nonEmpty(rc::gen::container<std::string>(rc::gen::elementOf(std::string("a1,;\"'=-\n"))));
    TableRow row = local_row(*text, *rc::gen::inRange(1, 1 << 30) / 100.0);
    row.key.device = *text;
    row.second = {*text, *rc::gen::inRange(1, 1 << 20) / 1000.0, 1e-3};
    row.other_fields = {{"note", *text}};
    const TableRow read = parse_table("t", table_text({&row, 1})).rows.at(0);
    RC_ASSERT(read.key == row.key && read.first == row.first && read.second == row.second);
    RC_ASSERT(read.time_us == row.time_us && read.other_fields == row.other_fields);
  };
  const auto result = rc::detail::checkTestable(property, rc::detail::TestMetadata{},
                                                rc::detail::TestParams{.seed = 1, .maxSuccess = 300});
  std::ostringstream message;
  rc::detail::printResultMessage(result, message);
  EXPECT_TRUE(result.is<rc::detail::SuccessResult>()) << message.str();
}

TEST(Table, ReadsAitersTunedRows) {
  const std::vector<TableRow> rows = read_table("tests/data/tuning/aiter_tuned.csv").rows;
  ASSERT_EQ(rows.size(), 3);
  EXPECT_EQ(rows[0].key.device, "AMD gfx942 with 304 CUs");
  EXPECT_EQ(rows[0].key.layer.spec().describe(),
            "8 experts, top-2, hidden 256, inter 128, swiglu, fp8 weights, bf16 io, fp8_block inputs");
  EXPECT_EQ(rows[0].second, (TableStage{"made_up_second", 7.25}));
  EXPECT_EQ(rows[0].time_us, 19.75);
  EXPECT_THAT(rows[0].other_fields, testing::Contains(testing::Pair("err2", "1.5%")));
  EXPECT_EQ(rows[1].first, TableStage{"made_up_whole"});
  EXPECT_EQ(rows[1].second, rows[1].first);
  EXPECT_EQ(rows[1].tflops, std::nullopt);
  EXPECT_EQ(why_stale(rows[0]), std::nullopt);
  EXPECT_EQ(why_stale(rows[2]), "its time, -1, marks a failure");
}

TEST(Table, AitersUnknownNamesSurviveBeingWrittenAndRead) {
  const std::string header =
      "cu_num,token,model_dim,inter_dim,expert,topk,act_type,dtype,q_dtype_a,q_dtype_w,q_type,use_g1u1,"
      "doweight_stage1,kernelName1,kernelName2,us\n";
  const auto table = [&](const std::string& names) {
    return parse_table("t", header + "304,1,256,128,8,2," + names + ",1,0,a,b,5\n").rows;
  };
  const std::vector<TableRow> rows = table("Type.Mish,torch.BF16,torch.int8,torch.fnuz,Type.per_Token");
  EXPECT_THAT(key_fields(rows.at(0).key),
              testing::IsSupersetOf({"gated Mish", "bf16", "int8 per_Token", "fnuz per_Token"}));
  EXPECT_TRUE(parse_table("t", table_text(rows)).rows.at(0).key == rows.at(0).key);
  for (const char* names : {"Silu,torch.,int8,int8,No", "Silu,torch. x,int8,int8,No"}) {
    EXPECT_TRUE(refuses([&] { table(names); }, "t:2: dtype has no name after its prefix"));
  }
}

TEST(Table, NoneIsWrittenThatCouldNotBeRead) {
  TableRow row = local_row("cpu.strided", 1);
  for (int column = 0; column < 240; ++column) row.other_fields.emplace_back(std::to_string(column), "");
  EXPECT_TRUE(refuses([&] { table_text({&row, 1}); }, "the resulting table has more than"));
}

TEST(Table, ALongFileIsReadToItsEnd) {
  const std::string row = "1,GPU,8,2,64,64,bf16,swiglu,1,a.b," + std::string(1000, 'k') + ",5,0\r\n";
  std::string text = kHeader;
  for (int count = 0; count < 1100; ++count) text += row;
  const std::vector<TableRow> rows = parse_table("t", text).rows;
  ASSERT_EQ(rows.size(), 1100);
  EXPECT_EQ(rows.back().place, "t:1101");
  for (const TableRow& read : rows) ASSERT_EQ(read.second.kernel.size(), 1000);
}

TEST(Table, TokensRoundUpToABucket) {
  const std::pair<std::int64_t, int> cases[] = {{0, 1},   {1, 1},    {2, 2},         {3, 4},
                                                {64, 64}, {65, 128}, {32768, 32768}, {1LL << 40, 32768}};
  for (const auto& [tokens, bucket] : cases) EXPECT_EQ(bucket_tokens(bucket_index(tokens)), bucket);
}

TEST(TableReview, TheFastestRowThatIsNotStaleWins) {
  std::vector<TableRow> rows = {local_row("cpu.strided", 9),     local_row("cpu.gone", 1),
                                local_row("cpu.strided", 5),     local_row("cpu.strided", 5),
                                local_row("cpu.strided", 2, 24), local_row("cpu.strided", 0),
                                local_row("other.kernel", 1)};
  rows.back().key.device = "~ Another device";
  const TableReview review = review_rows(rows);
  const auto finding = [](std::size_t row, const char* reason) {
    return testing::FieldsAre(row, HasSubstr(reason));
  };
  EXPECT_THAT(review.winners, ElementsAre(2, 6));
  EXPECT_THAT(review.duplicates, ElementsAre(finding(0, "5 us against 9"), finding(3, "5 us against 5")));
  EXPECT_THAT(review.stale, ElementsAre(finding(1, "no kernel 'cpu.gone'"), finding(4, "power of two"),
                                        finding(5, "failure")));
  EXPECT_EQ(review.unjudged, 1);
}

TEST(TableReview, TheShippedTablesAreClean) {
  const TableReview review = review_rows(shipped_rows());
  EXPECT_EQ(review.winners.size(), shipped_rows().size());
}

}  // namespace
}  // namespace moekit::test
