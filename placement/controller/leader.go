package controller

import (
	"context"
	"log/slog"

	"github.com/flotilla-kv/flotilla/internal/wait"
	"github.com/flotilla-kv/flotilla/keyspace"
	"github.com/flotilla-kv/flotilla/statemachine"
	"github.com/flotilla-kv/flotilla/wire"
)

// leaderState is what the controller's parts share during one term as range 1's leader.
type leaderState struct {
	term     uint64
	keyspace *keyspace.Keyspace
	log      *slog.Logger
	// ctx ends with the term.
	ctx   context.Context
	tasks *wait.Tasks
	// wake makes the control loop start its next round early.
	wake wait.Bell
}

// state returns range 1's state, or nil if the term is over.
func (l *leaderState) state() *statemachine.State {
	if state, term, ok := l.keyspace.Leading(); ok && term == l.term {
		return state
	}
	return nil
}

// members returns the member list, or false if the term is over.
func (l *leaderState) members() (memberList, bool) {
	if state := l.state(); state != nil {
		return state.Members(), true
	}
	return nil, false
}

// submit proposes a command to range 1, and waits until it is applied.
func (l *leaderState) submit(ctx context.Context, command *wire.Command) error {
	_, err := l.keyspace.Submit(ctx, command)
	return err
}

func (l *leaderState) setMemberState(ctx context.Context, members memberList, store wire.StoreID, state wire.Member_State) error {
	change := &wire.SetMemberState{StoreId: uint64(store), State: state}
	if err := l.submit(ctx, &wire.Command{Op: &wire.Command_SetMemberState{SetMemberState: change}}); err != nil {
		return err
	}
	l.log.Info("member changed state", "member", members.name(store), "state", state)
	l.wake.Ring()
	return nil
}
