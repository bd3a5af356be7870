# Everything but test-clients needs only Go and make.

# Arguments for `make run` and `make bench`, as in: make run DEV="--nodes 5"
DEV ?=
BENCH ?=

# The linter is pinned in a module of its own: it has hundreds of dependencies.
LINT = "$$(go -C $(CURDIR)/tools/lint tool -n golangci-lint)" run --config $(CURDIR)/.golangci.yml

.PHONY: build run test test-clients lint generate bench

build:
	go build -o bin/flotilla ./cmd/flotilla

run: build
	exec bin/flotilla dev $(DEV)

# integration/ runs the product as a process, which Go's test cache cannot see.
test:
	go test ./...
	cd integration && go test -count=1 ./...

test-clients:
	cd integration && go test -count=1 -tags clients ./clients/...

lint:
	$(LINT) ./...
	cd integration && $(LINT) ./...
	cd tools && $(LINT) ./...

generate:
	cd tools && go run ./protogen ..

bench:
	cd integration && go run ./bench $(BENCH)
