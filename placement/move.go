package placement

import (
	"errors"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// Step is one request to a range's leader. The zero Step means: wait.
type Step struct {
	Change *wire.ReplicaChange
	// TransferTarget is the store to transfer leadership to.
	TransferTarget wire.StoreID
}

// Next returns what the move needs next from the range, or that it is done. It
// depends on nothing but r, so a move can be resumed at any point.
func (m Move) Next(r *Range) (step Step, done bool) {
	from, to := r.Desc.On(m.From), r.Desc.On(m.To)
	arrived := m.To == 0 || to != nil && to.Role != wire.Replica_LEARNER
	switch {
	case r.Desc.Joint():
		return Step{}, false
	case from == nil && arrived:
		return Step{}, true
	case r.Leader == 0 || m.risksOnlyCopy(r): // Checked at each step: copying to the learner may reveal damage.
		return Step{}, false
	}
	voters := r.voters()
	if m.From == r.Leader {
		if i := slices.IndexFunc(voters, func(s wire.StoreID) bool { return s != m.From && r.ready(s) }); i >= 0 {
			return Step{TransferTarget: voters[i]}, false
		}
	}

	change := &wire.ReplicaChange{Generation: r.Desc.Generation}
	if !arrived && to == nil {
		change.AddLearnerStore = uint64(m.To)
		return Step{Change: change}, false
	}
	if !arrived {
		if !r.ready(m.To) {
			return Step{}, false
		}
		change.PromoteStore = uint64(m.To)
	}
	// If From still leads, no other voter was ready to take over. It is removed later, once the new voter can take over.
	if from != nil && m.From != r.Leader {
		change.RemoveStore = uint64(m.From)
	}
	result := Move{From: wire.StoreID(change.RemoveStore), To: wire.StoreID(change.PromoteStore)}
	if result == (Move{}) || !majority(result.after(voters), r.ready) {
		return Step{}, false
	}
	return Step{Change: change}, false
}

// risksOnlyCopy reports whether the move gives up an absent voter that may hold
// the only sound copy of a value. Only an operator may do that (K1).
func (m Move) risksOnlyCopy(r *Range) bool {
	return r.UnreadableKeys && m.Reason != NodeLeaving && m.Reason != Manual && slices.Contains(r.voters(), m.From) && !r.ready(m.From)
}

// CheckMove returns an error if an operator's move cannot be made.
func CheckMove(c Cluster, r *Range, m Move) error {
	p, voters := newPlanner(c), r.voters()
	switch to := p.loads[m.To]; {
	case !slices.Contains(voters, m.From):
		return errors.New("the node to move from has no voter")
	case slices.Contains(voters, m.To):
		return errors.New("the node to move to has a voter already")
	case to == nil || !to.eligible():
		return errors.New("the node to move to is down or leaving")
	case to.Full:
		return errors.New("the node to move to is full")
	case p.zoneConflicts(m.after(voters)) > p.zoneConflicts(voters):
		return errors.New("the move would crowd a zone, and be undone")
	}
	return nil
}
