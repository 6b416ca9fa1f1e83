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
BENCH_PACKAGES = $(DEMO_PACKAGES) ethtool iperf3 jq openvpn procps valgrind vde2

QUICK_TESTS = embed fabric link manual replay translate

.PHONY: build demo check lint test interop bench deb toolchain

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
	scripts/lint-shell
	$(CARGO) clippy --locked --workspace --all-targets -- -D warnings

test: toolchain
	@scripts/install-packages $(TEST_PACKAGES)
	$(CARGO) test --locked --workspace

# Against Linux and OpenSM, in QEMU. SCENARIOS="traffic dhcp" runs only those.
interop: toolchain
	tests/interop/run $(SCENARIOS)

# Needs root. BENCH="ipoib veth-plain --rounds 3" measures only those.
bench: build
	@scripts/install-packages $(BENCH_PACKAGES)
	bench/run $(TARGET_DIR)/release/ipoib $(BENCH) --link "$$($(CARGO) bench --locked --no-run --bench link \
		--message-format json-render-diagnostics | jq -r 'select(.target.name == "link") | .executable')"

# Leaves the package in target/deb.
deb: build
	@scripts/install-packages binutils dpkg-dev
	packaging/deb/build $(TARGET_DIR)/release/ipoib $(TARGET_DIR)/deb

toolchain:
	@scripts/check-rust
	@scripts/install-packages $(BUILD_PACKAGES)
