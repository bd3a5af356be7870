package wait

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

func woken(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func TestSleepEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if !Sleep(ctx, time.Second) {
			t.Error("a sleep within the deadline was cut short")
		}
		if Sleep(ctx, time.Hour) {
			t.Error("a sleep outlasted its context")
		}
	})
}

func TestBellRemembersOneRing(t *testing.T) {
	bell := NewBell()
	bell.Ring()
	bell.Ring()
	if first, second := woken(bell), woken(bell); !first || second {
		t.Errorf("woken %v, then %v; want true, then false", first, second)
	}
}

func TestSignalWakesThoseWhoAskedBefore(t *testing.T) {
	var signal Signal
	signal.Raise()
	first, second := signal.Next(), signal.Next()
	if woken(first) {
		t.Error("an earlier Raise woke a waiter")
	}
	signal.Raise()
	if !woken(first) || !woken(second) {
		t.Error("Raise missed a waiter")
	}
	if woken(signal.Next()) {
		t.Error("the signal stayed raised")
	}
}
