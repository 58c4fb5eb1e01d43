"""Tasks that learn from judged replies: DPO, ORPO, SimPO, KTO and reward models."""
