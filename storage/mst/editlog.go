package mst

import (
	"encoding/binary"
	"iter"
)

// editLog records an editor's edits, each as its kind, the key's length as a varint, the key and a version.
type editLog struct {
	on    bool
	edits int
	data  []byte
}

type editKind byte

const (
	insertVersion editKind = iota
	removeVersion
	dropOldest // the version's Rev says how many
)

func (l *editLog) add(kind editKind, key string, v Version) {
	if l.on {
		l.data = append(binary.AppendUvarint(append(l.data, byte(kind)), uint64(len(key))), key...)
		l.data, l.edits = v.appendTo(l.data), l.edits+1
	}
}

// EditLogged is Edit for an editor that keeps a Log.
func (t Tree) EditLogged() *Editor {
	e := t.Edit()
	e.log.on = true
	return e
}

// Log returns the edits so far, and their number. Logs may be concatenated.
func (e *Editor) Log() (log []byte, edits int) { return e.log.data, e.log.edits }

type loggedEdit struct {
	kind    editKind
	key     string
	version Version
}

func editsOf(log []byte) iter.Seq[loggedEdit] {
	return func(yield func(loggedEdit) bool) {
		for len(log) > 0 {
			size, at := uvarint(log, 1)
			edit := loggedEdit{kind: editKind(log[0]), key: string(log[at : at+int(size)])}
			if log = edit.version.decode(log[at+int(size):]); !yield(edit) {
				return
			}
		}
	}
}

// Redo repeats the edits of a Log that has passed a checksum.
func (e *Editor) Redo(log []byte) {
	for edit := range editsOf(log) {
		switch v := edit.version; edit.kind {
		case insertVersion:
			e.Insert(edit.key, v)
		case removeVersion:
			e.Remove(edit.key, v.Rev, v.Op)
		case dropOldest:
			e.DropOldest(edit.key, int(v.Rev))
		}
	}
}

// KeysOf yields the key of each edit of a Log.
func KeysOf(log []byte) iter.Seq[string] {
	return func(yield func(string) bool) {
		for edit := range editsOf(log) {
			if !yield(edit.key) {
				return
			}
		}
	}
}
