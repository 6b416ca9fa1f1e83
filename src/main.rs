//! The `ipoib` command.

fn main() -> std::process::ExitCode {
    ipoib::run_command_line()
}
