package placement

import (
	"errors"
	"slices"

	"github.com/flotilla-kv/flotilla/wire"
)

// Step is one request to a range's leader. The zero Step means: wait.
type Step struct {
	Change *wire.ReplicaChange
	// Heir is the store to hand leadership to.
	Heir wire.StoreID
}

// Next returns what the move needs next from the range, or that it is done. It
// depends on nothing but r, so a move can be taken up again at any point.
func (m Move) Next(r *Range) (step Step, done bool) {
	from, to := r.Desc.On(m.From), r.Desc.On(m.To)
	arrived := m.To == 0 || to != nil && to.Role != wire.Replica_LEARNER
	switch {
	case r.Desc.Joint():
		return Step{}, false
	case from == nil && arrived:
		return Step{}, true
	case r.Leader == 0 || m.risksOnlyCopy(r): // The move's own pull may be what finds the damage.
		return Step{}, false
	}
	voters := r.voters()
	if m.From == r.Leader {
		if i := slices.IndexFunc(voters, func(s wire.StoreID) bool { return s != m.From && r.ready(s) }); i >= 0 {
			return Step{Heir: voters[i]}, false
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
	// A leader with no heir stays until the newcomer is one.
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
	return r.UnreadableKeys && m.Reason != NodeLeaving && m.Reason != ByHand && slices.Contains(r.voters(), m.From) && !r.ready(m.From)
}

// CheckMove says why an operator's move of one of r's voters cannot be made, if it cannot.
func CheckMove(c Cluster, r *Range, m Move) error {
	p, voters := newPlanner(c), r.voters()
	switch to := p.sites[m.To]; {
	case !slices.Contains(voters, m.From):
		return errors.New("the node to move from has no voter")
	case slices.Contains(voters, m.To):
		return errors.New("the node to move to has a voter already")
	case to == nil || !to.sound():
		return errors.New("the node to move to is down or leaving")
	case to.Full:
		return errors.New("the node to move to is full")
	case p.crowding(m.after(voters)) > p.crowding(voters):
		return errors.New("the move would crowd a zone, and be undone")
	}
	return nil
}
