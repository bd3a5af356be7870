# Everything but test-clients and power-loss needs only Go and make.

# Arguments for `make run` and `make bench`, as in: make run DEV="--nodes 5"
DEV ?=
BENCH ?=

# For `make simulate`, which runs the SEEDS seeds after SEED, and for `make soak` and `make power-loss`.
SEED ?= 0
SEEDS ?= 100
DURATION ?= 5m

PREFIX ?= /usr/local
VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)

# The linter is pinned in a module of its own: it has hundreds of dependencies.
LINT = "$$(go -C $(CURDIR)/tools/lint tool -n golangci-lint)" run --config $(CURDIR)/.golangci.yml

.PHONY: build run test test-clients simulate soak power-loss lint generate bench install dist full-disk bit-flips

build:
	go build -o bin/flotilla ./cmd/flotilla

run: build
	exec bin/flotilla dev $(DEV)

# integration/ runs the product as a process, which Go's test cache cannot see.
test:
	go test ./...
	cd integration && go test -count=1 ./...
ifeq ($(shell go env CGO_ENABLED),1)
	cd integration && go test -count=1 -race ./simulation -run TestSeeds -seed 100 -seeds 4
else
	@echo "The race detector needs a C compiler, so its seeds were left out."
endif

test-clients:
	cd integration && go test -count=1 -tags clients ./clients/...

# The simulated disk decides what survives, so real syncs would only cost time.
simulate:
	cd integration && TMPDIR=$(firstword $(wildcard /dev/shm) /tmp) go test -count=1 -timeout 0 ./simulation -run TestSeeds -seed $(SEED) -seeds $(SEEDS)

soak:
	cd integration && go test -count=1 -timeout 0 -v ./soak -run TestSoak -seed $(SEED) -duration $(DURATION)

# Needs root, loop devices and mkfs.ext4.
power-loss:
	cd integration && go test -count=1 -timeout 0 -v -tags root ./soak -run TestPowerLoss -seed $(SEED) -duration $(DURATION)

bit-flips:
	cd integration && go test -count=1 -timeout 0 -v ./inprocess -run TestLoneNodeSurvivesAnyFlippedBit -flips 3200

# Needs root, to mount small filesystems.
full-disk:
	cd integration && go test -count=1 -tags root ./resilience -run TestFullFilesystem

lint:
	$(LINT) ./...
	cd integration && $(LINT) ./...
	cd tools && $(LINT) ./...

generate:
	cd tools && go run ./protogen ..

bench:
	cd integration && go run ./bench $(BENCH)

install: build
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 bin/flotilla "$(DESTDIR)$(PREFIX)/bin/flotilla"

dist:
	rm -rf dist
	set -e; for arch in amd64 arm64; do \
		name=flotilla-$(VERSION)-linux-$$arch; \
		CGO_ENABLED=0 GOOS=linux GOARCH=$$arch go build -buildvcs=auto -trimpath -ldflags=-s -o dist/$$name/flotilla ./cmd/flotilla; \
		cp -R README.md deploy docs dist/$$name; \
		COPYFILE_DISABLE=1 tar -C dist -czf dist/$$name.tar.gz $$name; \
		rm -r dist/$$name; \
	done
	cd dist && $$(command -v sha256sum || echo shasum -a 256) *.tar.gz > SHA256SUMS
