package workload

import (
	"bytes"
	"fmt"
	"math"
	"os"
	"time"
)

// never is when a call returns whose outcome is unknown.
const never = time.Duration(math.MaxInt64)

// call says who asked whom, and when. No two times of a round are equal.
type call struct {
	client          int
	node            string
	began, returned time.Duration
	err             error
}

func (c call) String() string {
	text := fmt.Sprintf("client %d on %s from %v to %v", c.client, c.node, c.began, c.returned)
	if c.err != nil {
		text += fmt.Sprintf(" (%v)", c.err)
	}
	return text
}

// history is all that one round's clients asked and were told.
type history struct {
	calm bool
	// start is the store before the round.
	start moment
	// events is what the watch of every key delivered.
	events      []record
	operations  []operation
	compactions []compaction
	leases      []*lease
	watches     []*watch
}

type operation struct {
	call
	request  request
	reply    reply
	revision int64
}

func (o operation) String() string {
	return fmt.Sprintf("%v: %v gave %v at revision %d", o.call, o.request, o.reply, o.revision)
}

type compaction struct {
	call
	revision int64
}

type lease struct {
	id  int64
	ttl time.Duration
	// renewals include the grant.
	renewals    []call
	revocations []call
	// lock is the attempt to lock with this lease, and unlock the release.
	lock, unlock *call
}

const lockName = "k31/lock"

func (l *lease) lockKey() string { return fmt.Sprintf("%s/%x", lockName, l.id) }

type watch struct {
	call
	keys span
	// from is zero for a watch of what comes after its creation.
	from int64
	// created is the header revision of the first reply.
	created    int64
	deliveries []delivery
}

// delivery is a watch's reply: events, progress, or the news that its next revision is compacted.
type delivery struct {
	at                  time.Duration
	revision, compacted int64
	events, previous    []record
}

// save writes the history as text.
func (h *history) save(path string) error {
	var text bytes.Buffer
	fmt.Fprintln(&text, "start:", h.start.revision, h.start.state)
	for _, e := range h.events {
		fmt.Fprintln(&text, "event:", e)
	}
	for _, o := range h.operations {
		fmt.Fprintln(&text, o)
	}
	for _, c := range h.compactions {
		fmt.Fprintln(&text, c.call, "compacted", c.revision)
	}
	for _, l := range h.leases {
		fmt.Fprintln(&text, "lease", l.id, l.ttl, "renewals", l.renewals, "revocations", l.revocations, "lock", l.lock, "unlock", l.unlock)
	}
	return os.WriteFile(path, text.Bytes(), 0o644)
}
