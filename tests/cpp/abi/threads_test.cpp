// The library among a program's own threads and processes.
#include <gmock/gmock.h>
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "operations.h"

namespace treadle::testing {
namespace {

class Threads : public EachOperation {
 protected:
  bool gives_the_right_result(float value) const {
    const Buffer input = input_of(value);
    Buffer output = blank_output();
    Operands operands(input.data(), output.data());
    const AnyArgs args = operation().args(operands);
    return operation().run(context.get(), &args, nullptr) == TREADLE_OK &&
           output == operation().expected(value);
  }

  Context context{cpu, 3};
};
TREADLE_FOR_EACH_OPERATION(Threads);

TEST_P(Threads, ShareOneContext) {
  std::vector<std::thread> threads;
  for (const float value : {1.0F, 2.0F, 4.0F, 0.5F, 1.0F, 2.0F, 4.0F, 0.5F}) {
    threads.emplace_back([this, value] {
      for (int repeat = 0; repeat < 2; ++repeat) EXPECT_TRUE(gives_the_right_result(value));
    });
  }
  for (std::thread& thread : threads) thread.join();
}

TEST_P(Threads, AreNotAwaitedInAForkedChild) {
  ASSERT_TRUE(gives_the_right_result(1));  // starts the pool that the child will lack
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);  // turns a hang into a failure
    _exit(gives_the_right_result(2) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST(LastError, BelongsToItsThreadAndOutlivesASuccess) {
  const char* name = nullptr;
  ASSERT_NE(treadle_kernel_name(nullptr, "mine", 0, &name), TREADLE_OK);
  std::thread([&] {
    EXPECT_STREQ(treadle_last_error(), "");
    EXPECT_NE(treadle_kernel_name(nullptr, "theirs", 0, &name), TREADLE_OK);
    EXPECT_THAT(treadle_last_error(), ::testing::HasSubstr("theirs"));
  }).join();
  EXPECT_EQ(treadle_kernel_name(nullptr, "glu", 0, &name), TREADLE_OK);
  EXPECT_THAT(treadle_last_error(), ::testing::HasSubstr("mine"));
}

}  // namespace
}  // namespace treadle::testing
