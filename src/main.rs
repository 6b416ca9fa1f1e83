//! The `ipoib` command.

mod cli;
mod tap;

fn main() -> std::process::ExitCode {
    cli::main()
}
