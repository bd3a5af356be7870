package workload

import (
	"fmt"
	"slices"
	"strings"
)

// record is one version of a key. In an event, version zero is a deletion.
type record struct {
	key, value                  string
	create, mod, version, lease int64
}

func (r record) String() string {
	return fmt.Sprintf("%s=%.12q(create %d, mod %d, version %d, lease %d)", r.key, r.value, r.create, r.mod, r.version, r.lease)
}

// span is the keys from start up to end, or start alone if there is no end.
type span struct{ start, end string }

var everything = span{"\x00", "\xff"}

func (s span) String() string { return fmt.Sprintf("%.24q..%q", s.start, s.end) }

func (s span) holds(key string) bool { return key == s.start || s.start < key && key < s.end }

// state is the store at one revision, in key order. It is never changed.
type state []record

func (s state) search(key string) (int, bool) {
	return slices.BinarySearchFunc(s, key, func(r record, key string) int { return strings.Compare(r.key, key) })
}

func (s state) within(keys span) state {
	from, _ := s.search(keys.start)
	to := from
	for to < len(s) && keys.holds(s[to].key) {
		to++
	}
	return s[from:to:to]
}

func (s state) get(key string) record {
	if i, found := s.search(key); found {
		return s[i]
	}
	return record{}
}

func (s state) after(events []record) state {
	if len(events) > 0 {
		s = slices.Clone(s)
	}
	for _, e := range events {
		i, found := s.search(e.key)
		if found {
			s = slices.Delete(s, i, i+1)
		}
		if e.version > 0 {
			s = slices.Insert(s, i, e)
		}
	}
	return s
}

type verb string

const (
	get    verb = "get"
	put    verb = "put"
	remove verb = "delete"
	// endLease deletes a lease's keys. It is never sent, but explains a revision.
	endLease verb = "end lease"
)

type step struct {
	verb            verb
	keys            span
	value           string
	lease           int64
	revision, limit int64
}

// guard holds if every key of its span was last changed before a revision.
type guard struct {
	keys   span
	before int64
}

func (g guard) String() string { return fmt.Sprintf("%v changed before %d", g.keys, g.before) }

// request is a transaction. One with a single step and no guard is sent as a plain call.
type request struct {
	guards          []guard
	then, otherwise []step
	serializable    bool
}

func single(s step) request { return request{then: []step{s}} }

func (r request) String() string {
	var text strings.Builder
	if r.serializable {
		text.WriteString("serializable ")
	}
	if len(r.guards) > 0 {
		fmt.Fprintf(&text, "if %v then %v else %v", r.guards, r.then, r.otherwise)
	} else {
		fmt.Fprint(&text, r.then)
	}
	return text.String()
}

func (s step) String() string {
	return fmt.Sprintf("%s %v %.12q lease=%d revision=%d limit=%d", s.verb, s.keys, s.value, s.lease, s.revision, s.limit)
}

// result is what a step read or replaced.
type result struct {
	count   int64
	records []record
}

func (r result) String() string { return fmt.Sprint(r.count, r.records) }

type reply struct {
	succeeded bool
	results   []result
}

func (r reply) String() string { return fmt.Sprint(r.succeeded, r.results) }

func (r reply) equal(other reply) bool {
	return r.succeeded == other.succeeded && slices.EqualFunc(r.results, other.results, func(a, b result) bool {
		return a.count == b.count && slices.Equal(a.records, b.records)
	})
}

// evaluate runs r on s as the given revision. past gives the state at an earlier one.
func (r request) evaluate(s state, revision int64, past func(int64) state) (out reply, events []record) {
	out.succeeded = !slices.ContainsFunc(r.guards, func(g guard) bool {
		return slices.ContainsFunc(s.within(g.keys), func(r record) bool { return r.mod >= g.before })
	})
	steps := r.then
	if !out.succeeded {
		steps = r.otherwise
	}
	for _, step := range steps {
		if step.revision > 0 {
			res, _ := step.evaluate(past(step.revision), revision)
			out.results = append(out.results, res)
			continue
		}
		res, changes := step.evaluate(s, revision)
		out.results, events, s = append(out.results, res), append(events, changes...), s.after(changes)
	}
	return out, events
}

func (st step) evaluate(s state, revision int64) (res result, events []record) {
	found := s.within(st.keys)
	if st.verb == endLease {
		found = slices.DeleteFunc(slices.Clone(s), func(r record) bool { return r.lease != st.lease })
	}
	res = result{int64(len(found)), found}
	switch st.verb {
	case get:
		if st.limit > 0 {
			res.records = found[:min(st.limit, res.count)]
		}
	case put:
		written := record{key: st.keys.start, value: st.value, create: revision, mod: revision, version: 1, lease: st.lease}
		for _, old := range found {
			written.create, written.version = old.create, old.version+1
		}
		events = []record{written}
	case remove, endLease:
		for _, old := range found {
			events = append(events, record{key: old.key, mod: revision})
		}
	}
	return res, events
}

// timeline is the store at every revision of a round. Its first moment is the round's start.
type timeline []moment

type moment struct {
	revision int64
	events   []record
	state    state
}

// index returns the position of the last moment at or before a revision, or else of the first.
func (t timeline) index(revision int64) int {
	i, _ := slices.BinarySearchFunc(t, revision+1, func(m moment, revision int64) int { return int(m.revision - revision) })
	return max(0, i-1)
}

func (t timeline) at(revision int64) state { return t[t.index(revision)].state }

// writes reports whether r would make exactly moment i out of the one before, and what it would reply.
func (t timeline) writes(r request, i int) (reply, bool) {
	if i == 0 {
		return reply{}, false
	}
	out, events := r.evaluate(t[i-1].state, t[i].revision, t.at)
	return out, slices.Equal(events, t[i].events)
}

// goneAt returns the revision from which no record matches any more. It reports false if one does to the end.
func (t timeline) goneAt(matches func(record) bool) (int64, bool) {
	for i := len(t) - 1; i >= 0; i-- {
		if slices.ContainsFunc(t[i].state, matches) {
			if i == len(t)-1 {
				return 0, false
			}
			return t[i+1].revision, true
		}
	}
	return t[0].revision, true
}
