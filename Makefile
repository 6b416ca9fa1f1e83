# Each target first installs the Debian packages that it lacks, and says so.

CARGO ?= cargo
export CARGO
TARGET_DIR = $(or $(CARGO_TARGET_DIR),target)
# Finds a toolchain that rustup has only just installed.
export PATH := $(PATH):$(HOME)/.cargo/bin:/usr/sbin:/sbin

# The ibverbs-sys crate configures rdma-core to generate its bindings.
BUILD_PACKAGES = gcc libc6-dev cmake pkgconf python3 libclang-dev \
	libibverbs-dev ibverbs-providers
DEMO_PACKAGES = iproute2 iputils-ping
TEST_PACKAGES = $(DEMO_PACKAGES) ethtool iperf3 procps socat tcpdump tshark \
	dnsmasq-base dhcpcd-base isc-dhcp-client udhcpc
BENCH_PACKAGES = $(DEMO_PACKAGES) dpdk-dev ethtool gnuplot-nox iperf3 jq linux-perf openvpn procps socat \
	valgrind vde2

# Builds a bench or a test, and gives its path.
program = $$($(CARGO) $(1) --locked --no-run --$(1) $(2) --message-format json-render-diagnostics | \
	jq -r 'select(.target.name == "$(2)") | .executable')

QUICK_TESTS = embed fabric hatch link manual replay testing tokio translate

.PHONY: build demo check lint test interop vms bare-metal c-example bench bench-ports deb toolchain

build: toolchain
	$(CARGO) build --locked --release

demo: toolchain
	@scripts/install-packages $(DEMO_PACKAGES)
	$(CARGO) run --locked --release -- demo

# The quick gate. It leaves out the two slow suites, `cli` and `simulation`, and the doctests.
check: lint
	$(CARGO) test --locked --workspace --lib --bins $(QUICK_TESTS:%=--test %)

lint: toolchain
	@scripts/install-packages git shellcheck
	$(CARGO) fmt --all --check
	$(CARGO) fmt --check --manifest-path bare-metal/Cargo.toml
	scripts/lint-shell
	scripts/lint-python
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

test: toolchain
	@scripts/install-packages $(TEST_PACKAGES) valgrind
	$(CARGO) test --locked --workspace
	c/test

# Against Linux and OpenSM, in QEMU. SCENARIOS="traffic dhcp" runs only those.
interop: toolchain
	tests/interop/run $(SCENARIOS)

# Two VMs on --vhost-user. Needs root. IPOIB=PATH tests that binary.
vms: $(if $(IPOIB),,build)
	tests/vms/run $(or $(IPOIB),$(TARGET_DIR)/release/ipoib)

# The firmware example on Cortex-M4 and RISC-V, in QEMU.
bare-metal:
	@scripts/check-rust
	@scripts/install-packages binutils gcc qemu-system-arm qemu-system-misc
	bare-metal/run

# lwIP on the C library.
c-example: toolchain
	@scripts/install-packages valgrind
	c/run-example

# Needs root. BENCH="ipoib veth-plain --rounds 3" measures only those.
bench: build
	@scripts/install-packages $(BENCH_PACKAGES)
	bench/run $(TARGET_DIR)/release/ipoib $(BENCH) --link "$(call program,bench,link)" >$(TARGET_DIR)/bench.txt
	@cat $(TARGET_DIR)/bench.txt
	bench/chart $(TARGET_DIR)/bench.txt docs/performance.svg

# Needs root, and two InfiniBand ports of one subnet: PORTS="mlx5_0:1 mlx5_1:1".
bench-ports: build
	@scripts/install-packages $(DEMO_PACKAGES) iperf3 jq
	bench/ports $(TARGET_DIR)/release/ipoib "$(call program,test,fabric)" $(PORTS)

# Leaves the package in target/deb.
deb: build
	@scripts/install-packages binutils dpkg-dev
	packaging/deb/build $(TARGET_DIR)/release/ipoib $(TARGET_DIR)/deb

toolchain:
	@scripts/check-rust
	@scripts/install-packages $(BUILD_PACKAGES)
