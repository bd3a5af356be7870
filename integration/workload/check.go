package workload

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
)

// shownViolations bounds a report: one fault tends to cause many.
const shownViolations = 6

// checker holds one history against the rules.
type checker struct {
	*history
	timeline timeline
	// claimed marks the moments that an acknowledged write has made.
	claimed []bool
	// explained marks those, and the moments that something else may have made.
	explained  []bool
	claims     []claim
	shown      []sighting
	violations []error
}

// sighting says that a reply had shown a revision by some time.
type sighting struct {
	at       time.Duration
	revision int64
}

// check returns the history's violations, and then saves a picture of it to the file picture.
func (h *history) check(picture string) error {
	c := &checker{history: h}
	c.buildTimeline()
	c.claimed, c.explained = make([]bool, len(c.timeline)), make([]bool, len(c.timeline))
	for _, o := range c.operations {
		if o.err == nil {
			c.checkReply(o)
		}
	}
	for _, o := range c.operations {
		if o.err != nil {
			c.checkRefusal(o)
		}
	}
	for _, l := range c.leases {
		c.checkLease(l)
		c.checkLock(l)
	}
	for _, w := range c.watches {
		c.checkWatch(w)
	}
	c.checkCompactions()
	for i, m := range c.timeline {
		if i > 0 && !c.explained[i] {
			c.fail("nothing explains revision %d, or it repeats a write: %v", m.revision, m.events)
		}
	}
	c.checkFinality()
	c.checkOrder(picture)
	return errors.Join(c.violations...)
}

func (c *checker) fail(format string, args ...any) {
	if len(c.violations) < shownViolations {
		c.violations = append(c.violations, fmt.Errorf(format, args...))
	}
}

func (c *checker) buildTimeline() {
	c.timeline = timeline{c.start}
	for events := c.events; len(events) > 0; {
		n, last := 1, c.timeline[len(c.timeline)-1]
		for n < len(events) && events[n].mod == events[0].mod {
			n++
		}
		if events[0].mod <= last.revision {
			c.fail("R5: the watch of every key gave %v after revision %d", events[:n], last.revision)
		} else {
			c.timeline = append(c.timeline, moment{events[0].mod, events[:n], last.state.after(events[:n])})
		}
		events = events[n:]
	}
}

// checkReply checks that an acknowledged request did and saw what the model does at its revision.
func (c *checker) checkReply(o operation) {
	c.shown = append(c.shown, sighting{o.returned, o.revision})
	if o.revision < c.start.revision && o.request.serializable {
		return // The round knows nothing of that time.
	}
	i := c.timeline.index(o.revision)
	if out, ok := c.timeline.writes(o.request, i); ok && c.timeline[i].revision == o.revision && out.equal(o.reply) {
		if c.claimed[i] {
			c.fail("R3: two writes share a revision: %v", o)
		}
		c.claimed[i], c.explained[i] = true, true
		c.claim(o.call, wrote, o.revision, o)
		return
	}
	if out, events := o.request.evaluate(c.timeline[i].state, o.revision, c.timeline.at); len(events) > 0 {
		c.fail("R3: an acknowledged write is missing or differs: %v; revision %d holds %v", o, c.timeline[i].revision, c.timeline[i].events)
	} else if !out.equal(o.reply) {
		c.fail("R2: %v; want %v", o, out)
	}
	if o.request.serializable {
		return
	}
	c.claim(o.call, read, o.revision, o)
	if revision := o.request.then[0].revision; revision > 0 && revision < c.mustBeCompacted(o.began) {
		c.fail("R1: a compacted revision was read: %v", o)
	}
}

func (c *checker) checkRefusal(o operation) {
	first := o.request.then[0]
	switch {
	case errors.Is(o.err, rpctypes.ErrGRPCCompacted):
		if first.revision == 0 || first.revision >= c.mayBeCompacted(o.returned) {
			c.fail("R4: nobody compacted that far: %v", o)
		}
	case errors.Is(o.err, rpctypes.ErrGRPCLeaseNotFound):
		if i := slices.IndexFunc(c.leases, func(l *lease) bool { return l.id == first.lease }); i < 0 || o.returned < c.leases[i].earliestEnd() {
			c.fail("a live lease was not found: %v", o)
		}
	default:
		c.checkError(o.call, o.request)
		c.allow(o.call, o.request)
	}
}

// troubled reports whether err is one that a cluster with faults may give.
func troubled(err error) bool {
	code := status.Code(err)
	// The lock service keeps only the text of an error.
	return status.Convert(err).Message() == rpctypes.ErrNoSpace.Error() || code == codes.Unavailable || code == codes.DeadlineExceeded || code == codes.ResourceExhausted
}

func (c *checker) checkError(made call, what any) {
	if made.err != nil && (c.calm || !troubled(made.err)) {
		c.fail("unexpected error: %v: %v", made, what)
	}
}

// allow lets r explain one revision, at any time after the call began.
func (c *checker) allow(made call, r request) {
	var revisions []int64
	for i, m := range c.timeline {
		if c.claimed[i] {
			continue
		}
		if _, ok := c.timeline.writes(r, i); ok {
			revisions, c.explained[i] = append(revisions, m.revision), true
		}
	}
	if len(revisions) > 0 {
		made.returned = never
		c.claims = append(c.claims, claim{made, mayHaveWritten, revisions, r})
	}
}

func (c *checker) claim(made call, kind claimKind, revision int64, what any) {
	c.claims = append(c.claims, claim{made, kind, []int64{revision}, what})
}

// mustBeCompacted returns the highest compaction acknowledged before a time.
func (c *checker) mustBeCompacted(at time.Duration) (revision int64) {
	for _, made := range c.compactions {
		if made.err == nil && made.returned < at {
			revision = max(revision, made.revision)
		}
	}
	return revision
}

// mayBeCompacted returns the highest compaction asked for before a time.
func (c *checker) mayBeCompacted(at time.Duration) (revision int64) {
	for _, made := range c.compactions {
		if made.began < at {
			revision = max(revision, made.revision)
		}
	}
	return revision
}

// checkCompactions relies on the workload, which asks for each revision once, and in rising order.
func (c *checker) checkCompactions() {
	for _, made := range c.compactions {
		if !errors.Is(made.err, rpctypes.ErrGRPCCompacted) || made.revision >= c.mayBeCompacted(made.returned) {
			c.checkError(made.call, fmt.Sprint("compact ", made.revision))
		}
	}
}

// checkFinality checks that nothing goes back behind a revision that any reply has shown (R2).
func (c *checker) checkFinality() {
	slices.SortFunc(c.shown, func(a, b sighting) int { return cmp.Compare(a.at, b.at) })
	slices.SortFunc(c.claims, func(a, b claim) int { return cmp.Compare(a.began, b.began) })
	var highest sighting
	shown := c.shown
	for _, made := range c.claims {
		for ; len(shown) > 0 && shown[0].at < made.began; shown = shown[1:] {
			if shown[0].revision > highest.revision {
				highest = shown[0]
			}
		}
		if revision := made.revisions[0]; made.kind == wrote && revision <= highest.revision || made.kind == read && revision < highest.revision {
			c.fail("R2: revision %d was shown at %v, before %v", highest.revision, highest.at, made.what)
		}
	}
}
