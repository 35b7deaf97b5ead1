#include "layer/atomic_file.h"

#include <gmock/gmock.h>
#include <unistd.h>

#include <fstream>

#include "moekit/error.h"

namespace moekit {
namespace {

namespace fs = std::filesystem;

class AtomicFileTest : public testing::Test {
 protected:
  void SetUp() override {
    fs::create_directories(folder);
    std::ofstream(path) << "old";
  }
  void TearDown() override { fs::remove_all(folder); }

  [[nodiscard]] std::string content() const {
    std::string text;
    std::getline(std::ifstream(path), text);
    return text;
  }
  [[nodiscard]] auto file_count() const { return std::distance(fs::directory_iterator(folder), {}); }

  fs::path folder = fs::path(testing::TempDir()) / ("moekit-atomic-" + std::to_string(getpid()));
  fs::path path = folder / "file";
};

TEST_F(AtomicFileTest, TheOldFileStaysUntilTheCommit) {
  AtomicFile file(path);
  file.write("new ");
  file.write("text");
  EXPECT_EQ(content(), "old");
  file.commit();
  EXPECT_EQ(content(), "new text");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(AtomicFileTest, WithoutACommitNothingChanges) {
  AtomicFile(path).write("new");
  EXPECT_EQ(content(), "old");
  EXPECT_EQ(file_count(), 1);
}

TEST_F(AtomicFileTest, KeepsALinkAndThePermissions) {
  constexpr fs::perms kPrivate = fs::perms::owner_read | fs::perms::owner_write;
  fs::permissions(path, kPrivate);
  fs::create_symlink("file", folder / "link");
  AtomicFile file(folder / "link");
  file.write("new");
  file.commit();
  EXPECT_TRUE(fs::is_symlink(folder / "link"));
  EXPECT_EQ(content(), "new");
  EXPECT_EQ(fs::status(path).permissions(), kPrivate);
}

TEST_F(AtomicFileTest, RefusesAPathThatCannotBeWrittenAtOnce) {
  using testing::HasSubstr;
  using testing::ThrowsMessage;
  EXPECT_THAT([&] { AtomicFile file(folder / "absent/file"); },
              ThrowsMessage<InvalidInput>(HasSubstr("absent/file: No such file")));
  EXPECT_THAT([&] { AtomicFile file(folder); }, ThrowsMessage<InvalidInput>(HasSubstr("Is a directory")));
}

}  // namespace
}  // namespace moekit
