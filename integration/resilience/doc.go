// Package resilience kills real nodes, damages their files and reshapes their ranges under load,
// and checks what clients see meanwhile.
package resilience
